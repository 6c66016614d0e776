//! Writes the statuses of Services and pools.

use std::time::SystemTime;

use http::Method;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::{debug, info};

use super::{Intent, Outcome};
use crate::{
    kubernetes::{
        client::{Api, ApiError, escape},
        watch::POOLS_PATH,
    },
    model::{
        balancer::{CONDITION, Record},
        pool::PoolStatus,
    },
};

pub async fn write_status(api: &Api, intent: &Intent) -> Outcome {
    let Intent { service, record, .. } = intent;
    let path = format!("/api/v1/namespaces/{}/services/{}/status", escape(service.namespace()), escape(service.name()));
    // A strategic patch merges conditions by their type, so other controllers' stay.
    match api.write(Method::PATCH, &path, "application/strategic-merge-patch+json", &status_patch(intent)).await {
        Ok(IgnoredAny) => {
            if let Record::Assigned(_) = record {
                info!("assigned {record} to {service}");
            }
            Outcome::Settled
        }
        Err(ApiError::Refused { code: 404 | 409, .. }) => Outcome::Settled,
        Err(ApiError::Refused { code: 400 | 403 | 422, message }) => Outcome::Refused(message),
        Err(error) => {
            debug!("cannot write the status of {service}: {error}");
            Outcome::Failed
        }
    }
}

pub async fn write_pool(api: &Api, name: &str, status: &PoolStatus, ready_since: Option<&str>) -> Result<(), ApiError> {
    let ready = json!({
        "type": "Ready",
        "status": if status.fault.is_some() { "False" } else { "True" },
        "reason": if status.fault.is_some() { "Invalid" } else { "Valid" },
        "message": status.fault.as_deref().unwrap_or_default(),
        "observedGeneration": status.generation,
        "lastTransitionTime": ready_since.map_or_else(now, str::to_owned),
    });
    let patch = json!({"status": {"used": status.used, "free": status.free, "freeIPv4": status.free_v4, "conditions": [ready]}});
    match api.patch(&format!("{POOLS_PATH}/{}/status", escape(name)), &patch).await {
        Ok(IgnoredAny) | Err(ApiError::Refused { code: 404, .. }) => Ok(()),
        Err(error) => Err(error),
    }
}

pub(super) fn status_patch(Intent { version, record, .. }: &Intent) -> Value {
    let condition = |status: &str, reason: &str| json!({"type": CONDITION, "status": status, "reason": reason, "message": record.to_string(), "lastTransitionTime": now()});
    let status = match record {
        Record::None => json!({"conditions": [{"type": CONDITION, "$patch": "delete"}]}),
        Record::Waiting(trouble) => json!({"conditions": [condition("False", &trouble.reason)]}),
        Record::Assigned(grants) => {
            let ingress: Vec<_> = grants.iter().map(|grant| json!({"ip": grant.address})).collect();
            json!({"conditions": [condition("True", "Assigned")], "loadBalancer": {"ingress": ingress}})
        }
    };
    json!({"metadata": {"resourceVersion": version.to_string()}, "status": status})
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
