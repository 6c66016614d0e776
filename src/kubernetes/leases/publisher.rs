//! Writes this node's two Leases, and deletes those of nodes that have left.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{List, api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::{debug, info, warn};

use super::{REPORT_ANNOTATION, ROLE_LABEL, Role, STALE_ANNOTATION, StaleReport, collection_path};
use crate::{
    kubernetes::client::{Api, ApiError, escape},
    model::Name,
    support::backoff::Attempts,
};

#[derive(Clone)]
pub struct Publisher {
    pub api: Api,
    pub namespace: String,
    pub node: Name,
    /// Tells the watches that etcd may have been restored since this moment.
    pub restores: watch::Sender<Instant>,
}

/// A write of the heartbeat that the server accepted.
struct Accepted {
    version: String,
    renewed: MicroTime,
    at: Instant,
}

#[derive(Deserialize)]
struct Written {
    metadata: Version,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

/// Three renewals must be missed before the shortest-lived address can expire.
pub fn heartbeat_period(address_lifetime: Duration) -> Duration {
    (address_lifetime / 10).min(Duration::from_secs(10))
}

impl Publisher {
    /// Writes the newest encoded report until it lands. Meanwhile `failure` says why it has not.
    pub async fn write_reports(self, mut reports: watch::Receiver<String>, failure: watch::Sender<Option<String>>) {
        let mut attempts = Attempts::new(Duration::from_millis(200), Duration::from_secs(10));
        let mut warned = BTreeSet::new();
        while reports.changed().await.is_ok() {
            loop {
                let metadata = json!({"annotations": {REPORT_ANNOTATION: *reports.borrow_and_update()}});
                let Err(error) = self.upsert(Role::State, &self.lease(Role::State, metadata, json!({}))).await else {
                    break;
                };
                if error.code().is_some() && warned.insert(error.code()) {
                    self.explain(&error);
                } else {
                    debug!("cannot write this node's report: {error}");
                }
                // A new cause waits for the next renewal, since an error's text may differ each time.
                failure.send_if_modified(|failure| failure.replace(error.to_string()).is_none());
                sleep(attempts.pause()).await;
            }
            attempts.reset();
            failure.send_if_modified(|failure| failure.take().is_some());
            if !std::mem::take(&mut warned).is_empty() {
                info!("keeping Leases in namespace {} again", self.namespace);
            }
        }
    }

    /// Renews on each beat, so that it stops when the agent's own task does. A beat names the departed nodes.
    pub async fn renew(
        self,
        period: Duration,
        mut beats: watch::Receiver<Vec<Name>>,
        mut failures: watch::Receiver<Option<String>>,
    ) {
        let timeout = (period * 3).as_secs_f64().ceil() as u32;
        let (mut renewed, mut accepted) = (None, None);
        loop {
            let departed = tokio::select! {
                biased;
                Ok(()) = beats.changed() => {
                    renewed = Some(MicroTime(Timestamp::now()));
                    beats.borrow_and_update().clone()
                }
                // This write keeps its renewTime, because agents measure their peers' silence in renewals.
                Ok(()) = failures.changed() => Vec::new(),
                else => return,
            };
            let Some(renewed) = &renewed else { continue };
            let failure = failures.borrow_and_update().clone();
            let stale = failure.map(|error| json!(StaleReport { renew_time: renewed.clone(), error }).to_string());
            let spec = json!({"renewTime": renewed, "leaseDurationSeconds": timeout});
            let lease = self.lease(Role::Heartbeat, json!({"annotations": {STALE_ANNOTATION: stale}}), spec);
            match self.write_heartbeat(&lease, &mut accepted).await {
                Ok(version) => accepted = Some(Accepted { version, renewed: renewed.clone(), at: Instant::now() }),
                Err(error) => {
                    debug!("cannot renew this node's Lease: {error}");
                    continue;
                }
            }
            for node in departed {
                match self.remove(&node).await {
                    Ok(()) => info!("removed the Leases of {node}, which has left the cluster"),
                    Err(error) => debug!("cannot remove the Leases of {node}: {error}"),
                }
            }
        }
    }

    /// The write is conditional on the last one. That costs nothing, and reveals a restore of etcd even after the
    /// revision has passed its old value, when no watch could tell.
    async fn write_heartbeat(&self, lease: &Value, accepted: &mut Option<Accepted>) -> Result<String, ApiError> {
        if let Some(last) = accepted {
            let mut conditional = lease.clone();
            conditional["metadata"]["resourceVersion"] = json!(last.version);
            match self.api.patch::<Written>(&Role::Heartbeat.path(&self.namespace, &self.node), &conditional).await {
                Err(error) if matches!(error.code(), Some(404 | 409)) => {}
                written => return written.map(|written| written.metadata.resource_version),
            }
            if self.has_lost(last).await? {
                warn!(
                    "this node's last heartbeat is gone, so its Lease was deleted or etcd was restored; listing everything again"
                );
                self.restores.send_replace(last.at);
            }
            *accepted = None;
        }
        self.upsert(Role::Heartbeat, lease).await
    }

    /// False if the Lease was only edited, or has a later write of ours whose answer never came.
    async fn has_lost(&self, write: &Accepted) -> Result<bool, ApiError> {
        let selector = escape(&format!("metadata.name={}", Role::Heartbeat.lease_name(&self.node)));
        let path = format!("{}?fieldSelector={selector}", collection_path(&self.namespace));
        let found = match self.api.get::<List<Lease>>(&path).await {
            Err(error) if error.is_unavailable() => return Ok(true),
            found => found?,
        };
        let stored = found.items.into_iter().next().and_then(|lease| lease.spec?.renew_time);
        Ok(stored.is_none_or(|stored| stored.0.as_microsecond() < write.renewed.0.as_microsecond()))
    }

    fn lease(&self, role: Role, mut metadata: Value, mut spec: Value) -> Value {
        spec["holderIdentity"] = json!(self.node);
        metadata["name"] = json!(role.lease_name(&self.node));
        metadata["labels"] = json!({ROLE_LABEL: role.label(), "app.kubernetes.io/name": "extip"});
        json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})
    }

    /// A merge patch, which leaves alone what `extip rebalance` wrote. Returns the new version.
    async fn upsert(&self, role: Role, lease: &Value) -> Result<String, ApiError> {
        let written = match self.api.patch(&role.path(&self.namespace, &self.node), lease).await {
            Err(error) if error.code() == Some(404) => self.api.create(&collection_path(&self.namespace), lease).await,
            written => written,
        };
        written.map(|written: Written| written.metadata.resource_version)
    }

    /// The report goes last, since it is what makes us try again.
    async fn remove(&self, node: &str) -> Result<(), ApiError> {
        for role in [Role::Heartbeat, Role::State] {
            match self.api.delete(&role.path(&self.namespace, node)).await {
                Err(error) if error.code() != Some(404) => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }

    fn explain(&self, error: &ApiError) {
        let namespace = &self.namespace;
        let fix = match error.code() {
            Some(404) => format!("run kubectl create namespace {namespace}, or set --namespace"),
            Some(403) => "grant it as daemonset/extip.yaml does, or set --namespace".to_owned(),
            _ => "check the API server and its admission policies".to_owned(),
        };
        warn!(
            "cannot keep Leases in namespace {namespace}: {error}; {fix}. Until then this node's report is stale, it cannot hand addresses over, and failover may take seconds"
        );
    }
}
