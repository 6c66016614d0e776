//! Writes the statuses of Services and AddressPools.

use k8s_openapi::{
    api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, Service, ServiceStatus},
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time},
    jiff::Timestamp,
};
use kube::api::Patch;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    client::{Api, ApiError, Collection},
    manifest::CONDITION,
    watch::{POOLS_PATH, PoolSpec},
};
use crate::model::{
    balancer::{Grant, Record},
    pool::PoolStatus,
    service::ServiceKey,
};

/// The status as daemonset/crd.yaml defines it.
#[derive(Serialize)]
struct AddressPoolStatus {
    used: u64,
    free: u64,
    #[serde(rename = "freeIPv4")]
    free_v4: u64,
    conditions: [Condition; 1],
}

/// Stores `record` in the Service's status, if the Service is still at `version`.
pub async fn write_service(api: &Api, service: &ServiceKey, version: u64, record: &Record) -> Result<(), ApiError> {
    // A strategic patch merges conditions by their type, so other controllers' conditions stay.
    let patch = Patch::Strategic(service_patch(version, record));
    Collection::<Service>::namespaced(api, service.namespace()).patch_status(service.name(), &patch).await.map(drop)
}

pub async fn write_pool(api: &Api, name: &str, status: &PoolStatus, ready_since: Option<&str>) -> Result<(), ApiError> {
    let mut ready = match &status.fault {
        Some(fault) => condition("Ready", "False", "Invalid", fault.clone()),
        None => condition("Ready", "True", "Valid", String::new()),
    };
    ready.observed_generation = Some(status.generation);
    if let Some(since) = ready_since.and_then(|since| since.parse().ok()) {
        ready.last_transition_time = Time(since);
    }
    let status =
        AddressPoolStatus { used: status.used, free: status.free, free_v4: status.free_v4, conditions: [ready] };
    match Collection::<PoolSpec>::at(api, POOLS_PATH).patch_status(name, &Patch::Merge(json!({"status": status}))).await
    {
        Err(error) if error.code() != Some(404) => Err(error),
        _ => Ok(()),
    }
}

pub fn service_patch(version: u64, record: &Record) -> Value {
    let ours = |status, reason: &str| Some(vec![condition(CONDITION, status, reason, record.to_string())]);
    let status = match record {
        // `ServiceStatus` cannot express the directive that deletes one condition.
        Record::None => json!({"conditions": [{"type": CONDITION, "$patch": "delete"}]}),
        Record::Waiting(trouble) => {
            json!(ServiceStatus { conditions: ours("False", &trouble.reason), load_balancer: None })
        }
        Record::Assigned(grants) => {
            let load_balancer = Some(LoadBalancerStatus { ingress: Some(grants.iter().map(ingress).collect()) });
            json!(ServiceStatus { conditions: ours("True", "Assigned"), load_balancer })
        }
    };
    let metadata = ObjectMeta { resource_version: Some(version.to_string()), ..ObjectMeta::default() };
    json!({"metadata": metadata, "status": status})
}

fn ingress(grant: &Grant) -> LoadBalancerIngress {
    LoadBalancerIngress { ip: Some(grant.address.to_string()), ..LoadBalancerIngress::default() }
}

fn condition(kind: &str, status: &str, reason: &str, message: String) -> Condition {
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        last_transition_time: Time(Timestamp::now()),
        observed_generation: None,
    }
}
