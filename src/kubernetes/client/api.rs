//! Sends requests, and reads lists and watches without decoding their items.

use std::{net::SocketAddr, time::Duration};

use http::Request;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{bypass::Bypass, config::ApiAccess, connection, error::ApiError};

pub const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const HEAD_DEADLINE: Duration = Duration::from_secs(10);
pub const READ_DEADLINE: Duration = Duration::from_secs(30);
/// A page is held in memory whole, so its size sets the peak during a relist.
pub const PAGE_SIZE: u32 = 250;

/// Requests are never retried here: each caller knows whether its write is still wanted.
#[derive(Clone)]
pub struct Api {
    pub(super) client: kube::Client,
    pub(super) url: http::Uri,
    pub(super) bypass: Bypass,
}

/// One page of a list, with its items still undecoded.
pub struct Page {
    body: Vec<u8>,
}

#[derive(Deserialize)]
pub struct Listing<'a> {
    pub metadata: ListMetadata,
    #[serde(borrow)]
    pub items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListMetadata {
    pub resource_version: String,
    /// Empty on the last page.
    #[serde(rename = "continue")]
    pub next_page: String,
    pub remaining_item_count: Option<usize>,
}

/// Any object, of which only the `resourceVersion` is decoded.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Versioned {
    pub metadata: VersionMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VersionMetadata {
    pub resource_version: String,
}

impl Api {
    /// Reads the credentials but does not connect. Call it on the runtime that will make the requests.
    pub async fn new(access: &ApiAccess) -> anyhow::Result<Api> {
        let (config, proxy) = access.load().await?;
        let bypass = Bypass::default();
        Ok(Api { client: connection::build(&config, proxy, bypass.clone())?, url: config.cluster_url, bypass })
    }

    /// If the URL names `cluster_ip`, sends requests straight to `endpoints` from now on. An empty list ends that.
    pub fn bypass(&self, cluster_ip: SocketAddr, endpoints: &[SocketAddr]) {
        if self.url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok()) == Some(cluster_ip.ip()) {
            self.bypass.set(endpoints);
        }
    }

    /// For `kube::Api`. Only connecting has a timeout, so the caller must bound each request.
    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    pub fn url(&self) -> &http::Uri {
        &self.url
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        decode(&self.exchange(get_request(path)?, READ_DEADLINE).await?)
    }

    /// `after` is the previous page's `next_page`, or empty.
    pub async fn page(&self, path: &str, after: &str) -> Result<Page, ApiError> {
        let path = with_query(path, &format!("limit={PAGE_SIZE}&continue={}", escape(after)));
        Ok(Page { body: self.exchange(get_request(&path)?, READ_DEADLINE).await? })
    }

    /// The cheapest list that gives a collection's current revision and size.
    pub async fn first_item(&self, path: &str) -> Result<Page, ApiError> {
        Ok(Page { body: self.exchange(get_request(&with_query(path, "limit=1"))?, HEAD_DEADLINE).await? })
    }

    /// Starts a request whose answer never ends; the caller bounds the time after its head.
    pub async fn stream(&self, path: &str) -> Result<Body, ApiError> {
        timeout(HEAD_DEADLINE, self.send(get_request(path)?)).await.unwrap_or(Err(ApiError::Silent))
    }

    pub(super) async fn exchange(&self, request: Request<Vec<u8>>, deadline: Duration) -> Result<Vec<u8>, ApiError> {
        let response = timeout(deadline, async { read_all(self.send(request).await?).await }).await;
        response.unwrap_or(Err(ApiError::Silent))
    }

    async fn send(&self, request: Request<Vec<u8>>) -> Result<Body, ApiError> {
        let request = request.map(|body| if body.is_empty() { Body::empty() } else { Body::from(body) });
        let (head, body) = self.client.send(request).await.map_err(|error| ApiError::failed(&error))?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        Err(ApiError::from_answer(head.status.as_u16(), &read_all(body).await?))
    }
}

impl Page {
    pub fn listing(&self) -> Result<Listing<'_>, ApiError> {
        serde_json::from_slice(&self.body).map_err(|error| ApiError::failed(&error))
    }
}

fn get_request(path: &str) -> Result<Request<Vec<u8>>, ApiError> {
    Request::get(path).body(Vec::new()).map_err(|error| ApiError::failed(&error))
}

pub fn with_query(path: &str, query: &str) -> String {
    format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' })
}

/// Percent-encodes a path segment or a query value.
pub fn escape(text: &str) -> String {
    let encode = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"-._".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("%{byte:02X}")
        }
    };
    text.bytes().map(encode).collect()
}

async fn read_all(mut body: Body) -> Result<Vec<u8>, ApiError> {
    let mut all = Vec::new();
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(|error| ApiError::failed(&error))?.data_ref() {
            all.extend_from_slice(data);
        }
    }
    Ok(all)
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(|error| ApiError::failed(&error))
}
