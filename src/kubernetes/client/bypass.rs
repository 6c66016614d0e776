//! Reaches the API servers directly while their cluster IP fails.
//!
//! A pod reaches them through its node's service proxy. Without this, an agent whose node has stopped forwarding could
//! not tell its peers so, and its addresses would stay.

use std::net::SocketAddr;

use http::Uri;
use tokio::sync::watch;

/// Holds the API servers' own addresses while the bypass is in use, and nothing otherwise.
#[derive(Clone, Default)]
pub struct Bypass(watch::Sender<Vec<SocketAddr>>);

impl Bypass {
    /// An empty list ends the bypass.
    pub(super) fn set(&self, endpoints: &[SocketAddr]) {
        self.0.send_replace(endpoints.to_vec());
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.0.borrow().is_empty()
    }

    pub(super) async fn started(&self) {
        let _ = self.0.subscribe().wait_for(|endpoints| !endpoints.is_empty()).await;
    }

    /// Where to connect instead of `server`. The certificate is still checked against the name of `server`.
    pub(super) fn destination(&self, server: Uri) -> Uri {
        let endpoint = fastrand::choice(self.0.borrow().iter()).copied();
        endpoint.and_then(|endpoint| format!("https://{endpoint}").parse().ok()).unwrap_or(server)
    }
}
