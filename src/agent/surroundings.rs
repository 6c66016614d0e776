//! Two facts that no watch supplies: whether kube-proxy is healthy here, and the API server's addresses.

use std::{
    collections::BTreeSet,
    mem::{replace, take},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use http_body_util::BodyExt;
use k8s_openapi::{List, api::discovery::v1::EndpointSlice};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use crate::{
    kubernetes::client::{Api, escape},
    model::{address::parse_address, report::Forwarding},
    support::backoff::Attempts,
};

const PROXY_HEALTH_PORT: u16 = 10256;
const TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The name is resolved again this often, and a watch that has gone silent is replaced.
const REFRESH: Duration = Duration::from_secs(600);
const API_SERVER_ENDPOINTS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";

#[derive(Debug)]
pub enum Fact {
    ProxyHealthy(bool),
    Forwarding(Forwarding),
    /// Replaces the addresses sent before.
    ApiServer(Vec<IpAddr>),
}

/// Where the API servers listen, sorted. Unset until one has responded, and empty if we may not know.
pub type ApiEndpoints = Option<Vec<SocketAddr>>;

pub async fn follow_proxy(facts: mpsc::Sender<Fact>) {
    let mut told = None;
    loop {
        // One miss may be our own stall.
        let healthy = proxy_health().await == Some(true) || (told == Some(true) && proxy_health().await == Some(true));
        if told.replace(healthy) != Some(healthy) && facts.send(Fact::ProxyHealthy(healthy)).await.is_err() {
            return;
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// In a pod the URL names a cluster IP, so the addresses behind it are looked up too, if we may.
/// The agent binds nothing until the first `Fact::ApiServer`, which is sent only once the server has responded.
pub async fn follow_api_server(api: Api, endpoints: watch::Sender<ApiEndpoints>, facts: mpsc::Sender<Fact>) {
    let host = api.url().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let mut failures = Attempts::new(FIRST_PAUSE, Duration::from_secs(10));
    let mut refusals = Attempts::new(FIRST_PAUSE, REFRESH);
    let mut watches = Attempts::new(FIRST_PAUSE, REFRESH);
    let (mut was_refused, mut may_warn) = (false, true);
    let (mut named, mut behind) = (Vec::new(), Vec::new());
    loop {
        let (resolved, listed) = tokio::join!(
            timeout(TIMEOUT * 3, lookup_host((host.as_str(), 0))),
            api.get::<List<EndpointSlice>>(API_SERVER_ENDPOINTS)
        );
        // A failed or empty lookup keeps the known addresses.
        if let Ok(Ok(sockets)) = resolved {
            named = sockets.map(|socket| socket.ip()).collect();
        }
        let is_known = match &listed {
            Ok(list) => {
                let addresses: Vec<IpAddr> = list.items.iter().flat_map(addresses_of).collect();
                let sockets: BTreeSet<SocketAddr> = list.items.iter().flat_map(sockets_of).collect();
                endpoints.send_replace(Some(Vec::from_iter(sockets)));
                if !addresses.is_empty() {
                    behind = addresses;
                }
                true
            }
            // A server that is starting refuses everyone until it has read the roles.
            Err(error) if error.is_unavailable() => replace(&mut was_refused, true),
            Err(error) => {
                if take(&mut may_warn) {
                    warn!(
                        "cannot look up the API server's own addresses: {error}; nothing new is bound until that works"
                    );
                }
                false
            }
        };
        if is_known {
            endpoints.send_modify(|known| _ = known.get_or_insert_default());
            if facts.send(Fact::ApiServer([&named[..], &behind].concat())).await.is_err() {
                return;
            }
            may_warn = false;
        }
        let pause = match listed {
            Ok(list) => {
                let began = Instant::now();
                let changed = timeout(REFRESH, next_change(&api, list.metadata.resource_version.unwrap_or_default()));
                if changed.await == Ok(Some(true)) || began.elapsed() > TIMEOUT * 15 {
                    watches.reset();
                }
                watches.pause()
            }
            Err(error) if error.is_unavailable() => refusals.pause(),
            Err(_) => failures.pause(),
        };
        sleep(pause).await;
    }
}

fn addresses_of(slice: &EndpointSlice) -> impl Iterator<Item = IpAddr> {
    let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
    addresses.filter_map(|address| parse_address(address).ok())
}

fn sockets_of(slice: &EndpointSlice) -> impl Iterator<Item = SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
    addresses_of(slice).filter_map(move |address| Some(SocketAddr::new(address, port?)))
}

/// Returns when the API server's endpoints change, with `Some(true)`, or when the watch ends in any other way.
async fn next_change(api: &Api, version: String) -> Option<bool> {
    let path = format!("{API_SERVER_ENDPOINTS}&watch=true&resourceVersion={}", escape(&version));
    let event = api.stream(&path).await.ok()?.frame().await?.ok()?.into_data().ok()?;
    Some(!event.starts_with(br#"{"type":"ERROR""#))
}

/// Unset if no proxy answers on the health port.
pub async fn proxy_health() -> Option<bool> {
    let ask = async {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_HEALTH_PORT)).await?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        let mut answer = Vec::new();
        stream.take(1_024).read_to_end(&mut answer).await?;
        std::io::Result::Ok(answer.get(8..13) == Some(b" 200 "))
    };
    timeout(TIMEOUT, ask).await.ok()?.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICES: &str = r#"{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSliceList", "metadata": {},
        "items": [{"addressType": "IPv4", "endpoints": [{"addresses": ["198.51.100.9"]}]}]}"#;

    #[tokio::test(start_paused = true)]
    async fn the_api_servers_addresses_are_unknown_until_it_answers() {
        let told =
            told_after(&[(503, "down"), (429, "busy"), (403, "the roles are not read yet"), (200, SLICES)]).await;
        assert_eq!(told, [["10.96.0.1", "198.51.100.9"]]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_is_refused_twice_goes_on_and_keeps_asking() {
        let told = told_after(&[(403, "forbidden"), (403, "forbidden"), (200, SLICES)]).await;
        assert_eq!(told, [vec!["10.96.0.1"], vec!["10.96.0.1", "198.51.100.9"]]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_address_is_retired_by_another_and_not_by_a_refusal_or_an_empty_list() {
        let (changed, none) = (r#"{"type":"MODIFIED"}"#, r#"{"metadata": {}, "items": []}"#);
        let moved = SLICES.replace(".9", ".8").leak();
        let answers =
            [(200, SLICES), (200, changed), (403, "no"), (403, "no"), (200, none), (200, changed), (200, moved)];
        let told = told_after(&answers).await;
        assert_eq!(Vec::from_iter(told.iter().map(|addresses| &addresses[1][10..])), [".9", ".9", ".9", ".8"]);
    }

    async fn told_after(answers: &[(u16, &'static str)]) -> Vec<Vec<String>> {
        let ((api, mut calls), (sender, mut facts)) = (Api::fake(), mpsc::channel(16));
        tokio::spawn(follow_api_server(api, watch::Sender::new(None), sender));
        for &(code, body) in answers {
            timeout(Duration::from_secs(10), calls.recv()).await.expect("another request").unwrap().answer(code, body);
        }
        let mut told = Vec::new();
        while let Ok(Some(Fact::ApiServer(addresses))) = timeout(TIMEOUT, facts.recv()).await {
            told.push(addresses.iter().map(IpAddr::to_string).collect());
        }
        told
    }
}
