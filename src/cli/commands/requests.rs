//! The commands' requests through kube's API, each with a timeout.

use std::{fmt::Debug, time::Duration};

use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;

use crate::kubernetes::client::{Api, ApiError, PAGE_SIZE, READ_DEADLINE, WRITE_DEADLINE};

/// Objects of the kind `K`, in one namespace or in all, without `K`'s decoder.
///
/// The commands share their binary with the agent, so each type that they decode adds to every node's memory.
pub fn dynamic<K: Resource<DynamicType = ()>>(api: &Api, namespace: Option<&str>) -> kube::Api<DynamicObject> {
    let resource = ApiResource::erase::<K>(&());
    match namespace {
        Some(namespace) => kube::Api::namespaced_with(api.client(), namespace, &resource),
        None => kube::Api::all_with(api.client(), &resource),
    }
}

pub async fn read<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    within(READ_DEADLINE, request).await
}

pub async fn write<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    within(WRITE_DEADLINE, request).await
}

async fn within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    Ok(timeout(limit, request).await.map_err(|_| ApiError::Silent)??)
}

/// Every object that matches `params`, fetched a page at a time.
pub async fn list<K: Clone + Debug + DeserializeOwned + Resource>(
    objects: &kube::Api<K>,
    params: ListParams,
) -> Result<Vec<K>, ApiError> {
    let (mut items, mut params) = (Vec::new(), params.limit(PAGE_SIZE));
    loop {
        let page = read(objects.list(&params)).await?;
        items.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(items);
        }
    }
}

/// Sets one annotation, or removes it if `value` is `None`.
pub async fn annotate(
    objects: &kube::Api<DynamicObject>,
    name: &str,
    key: &str,
    value: Option<&str>,
) -> Result<(), ApiError> {
    // A merge patch removes a key with a null, which `ObjectMeta` cannot hold.
    let patch = Patch::Merge(json!({ "metadata": { "annotations": { key: value } } }));
    let params = PatchParams { field_manager: Some("extip".into()), ..PatchParams::default() };
    write(objects.patch(name, &params, &patch)).await.map(drop)
}
