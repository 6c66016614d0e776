//! Two facts that no watch supplies: whether kube-proxy is healthy here, and the API server's addresses.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use k8s_openapi::{List, api::discovery::v1::EndpointSlice};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    sync::mpsc,
    time::{sleep, timeout},
};

use crate::{api::Api, model::address::parse_address};

const PROXY_HEALTH_PORT: u16 = 10256;
const PATIENCE: Duration = Duration::from_secs(1);
const API_SERVER_ENDPOINTS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes";

#[derive(Debug)]
pub enum Fact {
    ProxyHealthy(bool),
    ApiServer(Vec<IpAddr>),
}

pub async fn follow_proxy(facts: mpsc::Sender<Fact>) {
    let mut told = None;
    loop {
        // One miss may be our own stall.
        let healthy = proxy_is_healthy().await || (told == Some(true) && proxy_is_healthy().await);
        if told.replace(healthy) != Some(healthy) && facts.send(Fact::ProxyHealthy(healthy)).await.is_err() {
            return;
        }
        sleep(Duration::from_secs(2)).await;
    }
}

/// In a pod the URL names a cluster IP, so the addresses behind it are looked up too, if we may.
pub async fn follow_api_server(api: Api, facts: mpsc::Sender<Fact>) {
    let host = api.url().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let mut pause = PATIENCE;
    loop {
        let (named, listed) = tokio::join!(
            timeout(PATIENCE * 3, lookup_host((host.as_str(), 0))),
            api.get::<List<EndpointSlice>>(API_SERVER_ENDPOINTS)
        );
        let answered = listed.as_ref().err().is_none_or(|error| error.is_unavailable());
        let endpoints = listed.into_iter().flat_map(|list| list.items).flat_map(|slice| slice.endpoints);
        let behind =
            endpoints.flat_map(|endpoint| endpoint.addresses).filter_map(|address| parse_address(&address).ok());
        let addresses = named.into_iter().flatten().flatten().map(|socket| socket.ip()).chain(behind).collect();
        if facts.send(Fact::ApiServer(addresses)).await.is_err() {
            return;
        }
        pause = if answered { Duration::from_secs(3_600) } else { (pause * 2).min(Duration::from_secs(60)) };
        sleep(pause).await;
    }
}

async fn proxy_is_healthy() -> bool {
    let ask = async {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_HEALTH_PORT)).await?;
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
        let mut answer = Vec::new();
        stream.take(1_024).read_to_end(&mut answer).await?;
        std::io::Result::Ok(answer.get(8..13) == Some(b" 200 "))
    };
    matches!(timeout(PATIENCE, ask).await, Ok(Ok(true)))
}
