//! How far each receiver has been told, kept in a Lease so that the next leader neither repeats nor skips.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::json;

use super::subject::Subject;
use crate::kubernetes::{
    client::{Api, ApiError},
    leases::{PROGRESS_ANNOTATION, PROGRESS_LEASE, ROLE_LABEL, collection_path},
    store::Cluster,
};

const MOST_RECENT: usize = 64;

/// A stored format. One that is missing or cannot be read means that nothing has been told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Nothing was owed when this was written.
    pub idle: bool,
    /// The last time that nothing was owed, in seconds since 1970.
    pub at: u32,
    /// The highest version of a Service at that time.
    pub version: u64,
    /// The subjects last delivered, each once, with its fingerprint.
    recent: VecDeque<(String, u64)>,
}

/// By a digest of the receiver's URL, which may hold a secret.
pub type AllProgress = BTreeMap<String, Progress>;

impl Progress {
    pub fn delivered(&mut self, subject: &Subject, fingerprint: u64) {
        let subject = subject.to_string();
        self.recent.retain(|(other, _)| *other != subject);
        if self.recent.len() >= MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((subject, fingerprint));
    }

    pub fn recent(&self) -> impl Iterator<Item = (Subject, u64)> {
        self.recent.iter().filter_map(|(subject, fingerprint)| Some((Subject::parse(subject)?, *fingerprint)))
    }
}

pub fn read(cluster: &Cluster) -> AllProgress {
    cluster.webhook_progress.get(&()).and_then(|stored| serde_json::from_str(stored).ok()).unwrap_or_default()
}

pub async fn write(api: &Api, namespace: &str, progress: &AllProgress) -> Result<(), ApiError> {
    let annotations = json!({PROGRESS_ANNOTATION: json!(progress).to_string()});
    let metadata = json!({"name": PROGRESS_LEASE, "labels": {ROLE_LABEL: "webhooks"}, "annotations": annotations});
    let (collection, lease) = (collection_path(namespace), json!({"metadata": metadata}));
    match api.patch::<IgnoredAny>(&format!("{collection}/{PROGRESS_LEASE}"), &lease).await {
        Err(error) if error.code() == Some(404) => api.create::<IgnoredAny>(&collection, &lease).await.map(drop),
        outcome => outcome.map(drop),
    }
}
