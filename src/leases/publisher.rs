//! Writes this node's two Leases, and deletes those of nodes that have left.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::{sync::watch, time::sleep};
use tracing::{debug, info, warn};

use super::{REPORT_ANNOTATION, ROLE_LABEL, Role, collection_path};
use crate::{
    api::{Api, ApiError},
    model::{Name, backoff::Attempts},
};

#[derive(Clone)]
pub struct Publisher {
    pub api: Api,
    pub namespace: String,
    pub node: Name,
}

/// Three renewals must be missed before the shortest-lived address can expire.
pub fn heartbeat_period(address_lifetime: Duration) -> Duration {
    (address_lifetime / 10).min(Duration::from_secs(10))
}

impl Publisher {
    /// Writes the newest encoded report until it lands.
    pub async fn write_reports(self, mut reports: watch::Receiver<String>) {
        let mut attempts = Attempts::new(Duration::from_millis(200), Duration::from_secs(10));
        let mut warned = BTreeSet::new();
        while reports.changed().await.is_ok() {
            loop {
                let report = reports.borrow_and_update().clone();
                let Err(error) = self.upsert(Role::State, json!({REPORT_ANNOTATION: report}), json!({})).await else {
                    break;
                };
                if error.is_unavailable() && warned.insert(error.code()) {
                    self.explain(&error);
                } else {
                    debug!("cannot write this node's report: {error}");
                }
                sleep(attempts.pause()).await;
            }
            attempts.reset();
            if !std::mem::take(&mut warned).is_empty() {
                info!("keeping Leases in namespace {} again", self.namespace);
            }
        }
    }

    /// Renews on each beat, so that it stops when the agent's own task does. A beat names the departed nodes.
    pub async fn renew(self, period: Duration, mut beats: watch::Receiver<Vec<Name>>) {
        let patience = (period * 3).as_secs_f64().ceil() as u32;
        while beats.changed().await.is_ok() {
            let departed = beats.borrow_and_update().clone();
            let spec = json!({"renewTime": MicroTime(Timestamp::now()), "leaseDurationSeconds": patience});
            if let Err(error) = self.upsert(Role::Heartbeat, json!({}), spec).await {
                debug!("cannot renew this node's Lease: {error}");
                continue;
            }
            for node in departed {
                match self.remove(&node).await {
                    Ok(()) => info!("removed the Leases of {node}, which has left the cluster"),
                    Err(error) => debug!("cannot remove the Leases of {node}: {error}"),
                }
            }
        }
    }

    /// A merge patch, which leaves alone what `extip rebalance` wrote.
    async fn upsert(&self, role: Role, annotations: Value, mut spec: Value) -> Result<(), ApiError> {
        spec["holderIdentity"] = json!(self.node);
        let labels = json!({ROLE_LABEL: role.label(), "app.kubernetes.io/name": "extip"});
        let metadata = json!({"name": role.lease_name(&self.node), "labels": labels, "annotations": annotations});
        let lease =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec});
        let written = match self.api.patch(&role.path(&self.namespace, &self.node), &lease).await {
            Err(error) if error.code() == Some(404) => self.api.create(&collection_path(&self.namespace), &lease).await,
            written => written,
        };
        written.map(|_: IgnoredAny| ())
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
            Some(404) => format!("run kubectl create namespace {namespace}"),
            _ => "grant it as daemonset/extip.yaml does".to_owned(),
        };
        warn!(
            "cannot keep Leases in namespace {namespace}: {error}; {fix}, or set --namespace. Until then failover takes seconds, and extip status does not see this node"
        );
    }
}
