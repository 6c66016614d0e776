//! Sends the election's writes to the API server.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use serde_json::json;
use tokio::time::timeout;
use tracing::{debug, warn};

use super::{
    lease::{LEASE_NAME, LEDGER_ANNOTATION},
    machine::{LEASE_DURATION, LeaseWrite, LeaseWriteResult},
};
use crate::kubernetes::{
    client::{Api, ApiError, Collection},
    leases::ROLE_LABEL,
};

/// A stopping agent waits no longer than this; its successor then waits out the Lease instead.
const RELEASE_WITHIN: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct LeaseWriter {
    leases: Collection<Lease>,
    warned: bool,
}

impl LeaseWriter {
    pub fn new(api: &Api, namespace: &str) -> Self {
        LeaseWriter { leases: Collection::namespaced(api, namespace), warned: false }
    }

    pub async fn write(&mut self, write: &LeaseWrite) -> LeaseWriteResult {
        let result = match write.version {
            Some(_) => self.leases.merge(LEASE_NAME, &lease(write)).await,
            None => self.leases.create(&lease(write)).await,
        };
        match (result, write.version) {
            (Ok(version), _) => version.parse().map_or(LeaseWriteResult::Failed, LeaseWriteResult::At),
            (Err(ApiError::Refused { code: 409, .. }), None) => {
                // Our watch sees only labelled Leases, so a Lease that lost its label would block every create.
                let metadata = ObjectMeta { labels: Some(labels()), ..ObjectMeta::default() };
                let _ = self.leases.merge(LEASE_NAME, &Lease { metadata, spec: None }).await;
                LeaseWriteResult::Conflict
            }
            (Err(ApiError::Refused { code: 404 | 409, .. }), Some(_)) => LeaseWriteResult::Conflict,
            (Err(error), _) => {
                if error.is_unavailable() && !std::mem::replace(&mut self.warned, true) {
                    warn!(
                        "cannot write the Lease {LEASE_NAME}: {error}; without a leader, no address is assigned from pools"
                    );
                } else {
                    debug!("cannot write the Lease {LEASE_NAME}: {error}");
                }
                LeaseWriteResult::Failed
            }
        }
    }

    /// Lets a successor start at once. The ledger stays.
    pub async fn release(&self, version: u64) {
        // `LeaseSpec` cannot express the null that removes a field.
        let patch = json!({"metadata": {"resourceVersion": version.to_string()}, "spec": {"holderIdentity": null}});
        if !matches!(timeout(RELEASE_WITHIN, self.leases.merge(LEASE_NAME, &patch)).await, Ok(Ok(_))) {
            debug!("could not release the Lease {LEASE_NAME}");
        }
    }
}

fn labels() -> BTreeMap<String, String> {
    [(ROLE_LABEL.into(), "leader".into())].into()
}

fn lease(write: &LeaseWrite) -> Lease {
    let now = MicroTime(Timestamp::now());
    let metadata = ObjectMeta {
        name: Some(LEASE_NAME.into()),
        resource_version: write.version.map(|version| version.to_string()),
        labels: Some(labels()),
        annotations: Some([(LEDGER_ANNOTATION.into(), write.ledger.to_string())].into()),
        ..ObjectMeta::default()
    };
    let spec = LeaseSpec {
        holder_identity: Some(write.holder.to_string()),
        lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
        acquire_time: write.acquires.then(|| now.clone()),
        renew_time: Some(now),
        ..LeaseSpec::default()
    };
    Lease { metadata, spec: Some(spec) }
}
