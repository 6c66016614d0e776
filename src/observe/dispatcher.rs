//! Runs the observer's HTTP requests on the API thread, and returns their results.

use std::{path::PathBuf, sync::Arc};

use http::Uri;
use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use tokio::{runtime::Handle, sync::mpsc};
use tracing::debug;

use super::{
    annotations::Patch,
    job::{HttpJob, HttpJobResult},
    webhooks::{post::Poster, progress},
};
use crate::kubernetes::{
    client::{Api, ApiError, Collection},
    manifest::{HOLDERS_ANNOTATION, PORTS_ANNOTATION},
};

pub struct Dispatcher {
    runtime: Handle,
    clients: Arc<HttpClients>,
    outcomes: mpsc::Receiver<HttpJobResult>,
}

struct HttpClients {
    api: Api,
    namespace: String,
    poster: Poster,
    done: mpsc::Sender<HttpJobResult>,
}

impl Dispatcher {
    /// Fails if the secret or the CA certificates cannot be read.
    pub fn new(
        runtime: Handle,
        api: Api,
        namespace: String,
        urls: &[Uri],
        secret: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let (done, outcomes) = mpsc::channel(64);
        let clients = Arc::new(HttpClients { api, namespace, poster: Poster::new(urls, secret)?, done });
        Ok(Dispatcher { runtime, clients, outcomes })
    }

    pub fn start(&self, job: HttpJob) {
        let clients = self.clients.clone();
        // The send fails only when the agent is stopping.
        self.runtime.spawn(async move { drop(clients.done.send(clients.run(job).await).await) });
    }

    pub async fn next(&mut self) -> Option<HttpJobResult> {
        self.outcomes.recv().await
    }
}

impl HttpClients {
    async fn annotate(&self, patch: &Patch) -> Result<(), ApiError> {
        // `ObjectMeta` cannot express the null that removes an annotation.
        let annotations = json!({HOLDERS_ANNOTATION: patch.holders, PORTS_ANNOTATION: patch.ports});
        let body = json!({"metadata": {"uid": patch.uid, "annotations": annotations}});
        let services = Collection::<Service>::namespaced(&self.api, patch.service.namespace());
        services.merge(patch.service.name(), &body).await.map(drop)
    }

    async fn run(&self, job: HttpJob) -> HttpJobResult {
        match job {
            HttpJob::Annotate(patch) => {
                let outcome = self.annotate(&patch).await;
                HttpJobResult::Annotated(patch.service, outcome)
            }
            HttpJob::Post { receiver, url, draft } => {
                let (subject, fingerprint) = (draft.subject.clone(), draft.fingerprint);
                let outcome = self.poster.deliver(&self.api, &url, draft).await;
                HttpJobResult::Posted { receiver, subject, fingerprint, outcome }
            }
            HttpJob::Store(all) => {
                let outcome = progress::write(&self.api, &self.namespace, &all).await;
                HttpJobResult::Stored(
                    outcome.inspect_err(|error| debug!("cannot store the webhooks' progress: {error}")).is_ok(),
                )
            }
        }
    }
}
