//! What has been delivered to each receiver, kept in a Lease so that the next leader neither repeats nor skips.

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::subject::WebhookSubject;
use crate::kubernetes::{
    client::{Api, ApiError, Collection},
    leases::{PROGRESS_ANNOTATION, PROGRESS_LEASE, ROLE_LABEL},
    store::Cluster,
};

const MOST_RECENT: usize = 64;

/// A stored format. One that is missing or cannot be read means that nothing has been delivered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeliveryProgress {
    /// The queue was empty when this was written.
    pub idle: bool,
    /// The last time that the queue was empty, in seconds since 1970.
    pub at: u32,
    /// The highest version of a Service at that time.
    pub version: u64,
    /// The subjects last delivered, each once, with its fingerprint.
    recent: VecDeque<(String, u64)>,
}

/// By a digest of the receiver's URL, which may hold a secret.
pub type AllProgress = BTreeMap<String, DeliveryProgress>;

impl DeliveryProgress {
    pub fn delivered(&mut self, subject: &WebhookSubject, fingerprint: u64) {
        let subject = subject.to_string();
        self.recent.retain(|(other, _)| *other != subject);
        if self.recent.len() >= MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((subject, fingerprint));
    }

    pub fn recent(&self) -> impl Iterator<Item = (WebhookSubject, u64)> {
        self.recent.iter().filter_map(|(subject, fingerprint)| Some((WebhookSubject::parse(subject)?, *fingerprint)))
    }
}

pub fn read(cluster: &Cluster) -> AllProgress {
    cluster.webhook_progress.get(&()).and_then(|stored| serde_json::from_str(stored).ok()).unwrap_or_default()
}

pub async fn write(api: &Api, namespace: &str, progress: &AllProgress) -> Result<(), ApiError> {
    let metadata = ObjectMeta {
        name: Some(PROGRESS_LEASE.into()),
        labels: Some([(ROLE_LABEL.into(), "webhooks".into())].into()),
        annotations: Some([(PROGRESS_ANNOTATION.into(), json!(progress).to_string())].into()),
        ..ObjectMeta::default()
    };
    let lease = Lease { metadata, spec: None };
    Collection::namespaced(api, namespace).merge_or_create(PROGRESS_LEASE, &lease, &lease).await.map(drop)
}
