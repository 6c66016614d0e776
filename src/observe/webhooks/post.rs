//! One attempt to deliver a notice.

use std::{
    error::Error,
    fmt::Write,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Request, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use k8s_openapi::api::core::v1::Service;
use ring::hmac;
use serde_json::Value;
use tokio::time::timeout;

use super::{body::Draft, subject::WebhookSubject};
use crate::{
    kubernetes::{
        client::{Api, ApiError, Collection},
        manifest::portable,
    },
    model::service::ServiceKey,
    support::text::{self, printable},
};

const DEADLINE: Duration = Duration::from_secs(10);
/// A notice about an address is urgent, so it is sent without manifests if fetching them takes longer than this.
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(1);
const MOST_ANSWER_BYTES: usize = 65_536;

#[derive(Clone)]
pub struct Poster {
    client: Client<HttpsConnector<HttpConnector>, String>,
    secret_file: Option<PathBuf>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum DeliveryResult {
    Delivered,
    /// The Service has just been deleted, which the next notice will say.
    Overtaken,
    Failed(String),
}

impl Poster {
    pub fn new(urls: &[Uri], secret_file: Option<PathBuf>) -> anyhow::Result<Self> {
        secret_file.as_deref().map(read_secret).transpose()?;
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but the API client already links it")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = if urls.iter().any(|url| url.scheme_str() == Some("https")) {
            let advice = "found no CA certificates to verify --notify-url with; set SSL_CERT_FILE";
            HttpsConnectorBuilder::new().with_provider_and_native_roots(provider).context(advice)?
        } else {
            let tls =
                rustls::ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
            let trust_no_one = tls.with_root_certificates(rustls::RootCertStore::empty());
            HttpsConnectorBuilder::new().with_tls_config(trust_no_one.with_no_client_auth())
        };
        // Connections are kept only within a burst: one that the receiver has closed would cost a retry.
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(1))
            .build(builder.https_or_http().enable_http1().build());
        Ok(Poster { client, secret_file })
    }

    pub async fn deliver(&self, api: &Api, url: &Uri, mut draft: Draft) -> DeliveryResult {
        if let WebhookSubject::Address(_) = draft.subject {
            let _ = timeout(MANIFEST_TIMEOUT, add_manifests(api, &mut draft)).await;
        } else {
            match add_manifests(api, &mut draft).await {
                Ok(true) => {}
                Ok(false) => return DeliveryResult::Overtaken,
                Err(error) => return DeliveryResult::Failed(error.to_string()),
            }
        }
        draft.body["time"] = humantime::format_rfc3339_millis(SystemTime::now()).to_string().into();
        let body = inert(&std::mem::take(&mut draft.body).to_string());
        match timeout(DEADLINE, self.post(url, body)).await {
            Ok(Ok(())) => DeliveryResult::Delivered,
            Ok(Err(error)) => DeliveryResult::Failed(printable(&format!("{error:#}"))),
            Err(_) => DeliveryResult::Failed(format!("no answer within {} s", DEADLINE.as_secs())),
        }
    }

    async fn post(&self, url: &Uri, body: String) -> anyhow::Result<()> {
        let mut request = Request::post(url)
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("extip/", env!("CARGO_PKG_VERSION")));
        if let Some((user, _)) = url.authority().and_then(|authority| authority.as_str().rsplit_once('@')) {
            request = request.header(header::AUTHORIZATION, basic_authorization(user));
        }
        // Read each time, so that a rotated Secret takes effect without a restart.
        if let Some(file) = &self.secret_file {
            request = request.header("X-Extip-Signature", signature(&read_secret(file)?, &body));
        }
        let answer = self.client.request(request.body(body)?).await.map_err(|error| innermost(&error))?;
        let status = answer.status();
        // Reading the answer frees the connection for the next notice; the status has already decided.
        let _ = timeout(DEADLINE / 10, Limited::new(answer.into_body(), MOST_ANSWER_BYTES).collect()).await;
        ensure!(status.is_success(), "it answers {status}");
        Ok(())
    }
}

/// The URL without the parts that may hold a token.
pub fn public_part(url: &Uri) -> String {
    let host = url.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    format!("{}://{}", url.scheme_str().unwrap_or_default(), host.unwrap_or_default())
}

/// False if a Service was not found. Keeping every manifest in memory would cost more than all else together.
async fn add_manifests(api: &Api, draft: &mut Draft) -> Result<bool, ApiError> {
    let mut found_all = true;
    for (index, key) in draft.manifests.iter().enumerate() {
        let Some(key) = key else { continue };
        match manifest(api, key).await? {
            Some(manifest) => draft.body["services"][index]["manifest"] = manifest,
            None => found_all = false,
        }
    }
    Ok(found_all)
}

async fn manifest(api: &Api, key: &ServiceKey) -> Result<Option<Value>, ApiError> {
    let service = Collection::<Service>::namespaced(api, key.namespace()).find::<Value>(key.name()).await?;
    Ok(service.as_ref().map(portable))
}

/// JSON escapes the oldest control characters only; terminals act on others too.
fn inert(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if text::is_active(character) {
            let _ = write!(safe, "\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

fn read_secret(file: &Path) -> anyhow::Result<Vec<u8>> {
    let secret = std::fs::read(file).with_context(|| format!("cannot read --notify-secret-file {}", file.display()))?;
    let secret = secret.trim_ascii_end();
    ensure!(!secret.is_empty(), "--notify-secret-file {} is empty", file.display());
    Ok(secret.to_vec())
}

fn signature(secret: &[u8], body: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), body.as_bytes());
    tag.as_ref().iter().fold("sha256=".to_owned(), |text, byte| text + &format!("{byte:02x}"))
}

/// Takes `user:password` as a URL has it, percent-encoded.
fn basic_authorization(user: &str) -> String {
    let mut pieces = user.split('%');
    let mut plain = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        match piece.split_at_checked(2).and_then(|(hex, rest)| Some((u8::from_str_radix(hex, 16).ok()?, rest))) {
            Some((byte, rest)) => plain.extend(std::iter::once(byte).chain(rest.bytes())),
            None => plain.extend(format!("%{piece}").bytes()),
        }
    }
    if !user.contains(':') {
        plain.push(b':');
    }
    format!("Basic {}", BASE64_STANDARD.encode(plain))
}

fn innermost(error: &dyn Error) -> anyhow::Error {
    anyhow::Error::msg(text::root_cause(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_matches_rfc_4231() {
        let expected = "sha256=5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        assert_eq!(signature(b"Jefe", "what do ya want for nothing?"), expected);
    }

    #[test]
    fn credentials_in_a_url_are_sent_and_never_logged() {
        assert_eq!(basic_authorization("Aladdin:open%20sesame"), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
        let url = "https://user:word@example.org:8443/token?key=1".parse().unwrap();
        assert_eq!(public_part(&url), "https://example.org:8443");
    }

    #[test]
    fn control_characters_are_escaped_and_read_back_the_same() {
        let text = Value::from("é\x1b\x7f\u{9b}\u{202e}");
        let json = inert(&text.to_string());
        assert_eq!(json, r#""é\u001b\u007f\u009b\u202e""#);
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), text);
    }
}
