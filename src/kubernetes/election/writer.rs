//! Sends the election's writes to the API server.

use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::{LEASE_NAME, LEDGER_ANNOTATION, LeaseWrite, Written, election::PATIENCE};
use crate::kubernetes::{
    client::{Api, ApiError},
    leases::{ROLE_LABEL, collection_path},
};

/// A stopping agent waits no longer than this; its successor then waits out the Lease instead.
const RELEASE_WITHIN: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct LeaseWriter {
    api: Api,
    collection: String,
    warned: bool,
}

#[derive(Deserialize)]
struct Answer {
    metadata: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

impl LeaseWriter {
    pub fn new(api: Api, namespace: &str) -> Self {
        LeaseWriter { api, collection: collection_path(namespace), warned: false }
    }

    pub async fn write(&mut self, write: &LeaseWrite) -> Written {
        let answer: Result<Answer, _> = match write.version {
            Some(_) => self.api.patch(&self.path(), &lease(write)).await,
            None => self.api.create(&self.collection, &lease(write)).await,
        };
        match (answer, write.version) {
            (Ok(answer), _) => answer.metadata.resource_version.parse().map_or(Written::Failed, Written::At),
            (Err(ApiError::Refused { code: 409, .. }), None) => {
                // Our watch sees only labelled Leases, so one that lost its label would be in the way for good.
                let _: Result<Value, _> =
                    self.api.patch(&self.path(), &json!({"metadata": {"labels": labels()}})).await;
                Written::Conflict
            }
            (Err(ApiError::Refused { code: 404 | 409, .. }), Some(_)) => Written::Conflict,
            (Err(error), _) => {
                if error.is_unavailable() && !std::mem::replace(&mut self.warned, true) {
                    warn!(
                        "cannot write the Lease {LEASE_NAME}: {error}; without a leader, no address is assigned from pools"
                    );
                } else {
                    debug!("cannot write the Lease {LEASE_NAME}: {error}");
                }
                Written::Failed
            }
        }
    }

    /// Lets a successor start at once. The ledger stays.
    pub async fn release(&self, version: u64) {
        let patch = json!({"metadata": {"resourceVersion": version.to_string()}, "spec": {"holderIdentity": null}});
        if !matches!(timeout(RELEASE_WITHIN, self.api.patch::<Value>(&self.path(), &patch)).await, Ok(Ok(_))) {
            debug!("could not release the Lease {LEASE_NAME}");
        }
    }

    fn path(&self) -> String {
        format!("{}/{LEASE_NAME}", self.collection)
    }
}

fn labels() -> Value {
    json!({ROLE_LABEL: "leader"})
}

fn lease(write: &LeaseWrite) -> Value {
    let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let mut lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": LEASE_NAME, "labels": labels(), "annotations": {LEDGER_ANNOTATION: write.ledger}},
        "spec": {"holderIdentity": write.holder, "leaseDurationSeconds": PATIENCE.as_secs(), "renewTime": now},
    });
    if let Some(version) = write.version {
        lease["metadata"]["resourceVersion"] = version.to_string().into();
    }
    if write.acquires {
        lease["spec"]["acquireTime"] = now.into();
    }
    lease
}
