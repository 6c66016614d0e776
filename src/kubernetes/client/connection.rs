//! kube's client, put together from its own layers so that each connection's buffer can be bounded.

use std::time::Duration;

use anyhow::bail;
use http::{HeaderValue, Request, header};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder};

const USER_AGENT: &str = concat!("extip/", env!("CARGO_PKG_VERSION"));
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Idle connections last from one heartbeat to the next. They close before a silent watch is retried, so that the retry
/// does not pick a dead connection.
const LONGEST_IDLE: Duration = Duration::from_secs(15);
/// Without a limit, every connection that has ever carried a list keeps 400 kB.
const BUFFER_BYTES: usize = 32 * 1024;

/// The client never retries, because a retry layer could hold a write for minutes, long after it has gone stale.
pub fn build(config: &Config) -> anyhow::Result<Client> {
    if let Some(proxy) = &config.proxy_url {
        bail!(
            "extip cannot reach the API server through a proxy ({}); add the server to NO_PROXY",
            proxy.host().unwrap_or_default()
        );
    }
    let mut connector = TimeoutConnector::new(config.rustls_https_connector()?);
    connector.set_connect_timeout(Some(CONNECT_DEADLINE));
    let connections = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(LONGEST_IDLE)
        .http1_max_buf_size(BUFFER_BYTES)
        .build(connector);
    let service = ServiceBuilder::new()
        .map_request(|mut request: Request<Body>| {
            request.headers_mut().insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
            request
        })
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(connections);
    Ok(Client::new(service, &config.default_namespace))
}
