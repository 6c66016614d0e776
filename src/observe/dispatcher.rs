//! Carries the observer's requests to the HTTP runtime, and their outcomes back.

use std::{path::PathBuf, sync::Arc};

use http::Uri;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{runtime::Handle, sync::mpsc};
use tracing::debug;

use super::{
    annotations::Patch,
    webhooks::{
        Draft, Outcome, Poster, Subject,
        progress::{self, AllProgress},
    },
};
use crate::{
    kubernetes::client::{Api, ApiError, escape},
    model::{
        manifest::{HOLDERS_ANNOTATION, PORTS_ANNOTATION},
        service::ServiceKey,
    },
};

/// Their makers bound how many are under way, so the courier needs no queue.
#[derive(Debug)]
pub enum Job {
    Annotate(Patch),
    Post { receiver: usize, url: Uri, draft: Draft },
    Store(AllProgress),
}

#[derive(Debug)]
pub enum Done {
    Annotated(ServiceKey, Result<(), ApiError>),
    Posted { receiver: usize, subject: Subject, fingerprint: u64, outcome: Outcome },
    Stored(bool),
}

pub struct Courier {
    runtime: Handle,
    means: Arc<Means>,
    outcomes: mpsc::Receiver<Done>,
}

struct Means {
    api: Api,
    namespace: String,
    poster: Poster,
    done: mpsc::Sender<Done>,
}

impl Courier {
    /// Fails if the secret or the CA certificates cannot be read.
    pub fn new(
        runtime: Handle,
        api: Api,
        namespace: String,
        urls: &[Uri],
        secret: Option<PathBuf>,
    ) -> anyhow::Result<Self> {
        let (done, outcomes) = mpsc::channel(64);
        let means = Arc::new(Means { api, namespace, poster: Poster::new(urls, secret)?, done });
        Ok(Courier { runtime, means, outcomes })
    }

    pub fn start(&self, job: Job) {
        let means = self.means.clone();
        // The send fails only when the agent is stopping.
        self.runtime.spawn(async move { drop(means.done.send(means.run(job).await).await) });
    }

    pub async fn next(&mut self) -> Option<Done> {
        self.outcomes.recv().await
    }
}

impl Means {
    async fn annotate(&self, patch: &Patch) -> Result<(), ApiError> {
        let (namespace, name) = (escape(patch.service.namespace()), escape(patch.service.name()));
        let annotations = json!({HOLDERS_ANNOTATION: patch.holders, PORTS_ANNOTATION: patch.ports});
        let body = json!({"metadata": {"uid": patch.uid, "annotations": annotations}});
        self.api.patch::<IgnoredAny>(&format!("/api/v1/namespaces/{namespace}/services/{name}"), &body).await.map(drop)
    }

    async fn run(&self, job: Job) -> Done {
        match job {
            Job::Annotate(patch) => {
                let outcome = self.annotate(&patch).await;
                Done::Annotated(patch.service, outcome)
            }
            Job::Post { receiver, url, draft } => {
                let (subject, fingerprint) = (draft.subject.clone(), draft.fingerprint);
                let outcome = self.poster.deliver(&self.api, &url, draft).await;
                Done::Posted { receiver, subject, fingerprint, outcome }
            }
            Job::Store(all) => {
                let outcome = progress::write(&self.api, &self.namespace, &all).await;
                Done::Stored(
                    outcome.inspect_err(|error| debug!("cannot store the webhooks' progress: {error}")).is_ok(),
                )
            }
        }
    }
}
