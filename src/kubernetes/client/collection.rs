//! Writes to one kind of resource, with requests that kube builds from k8s-openapi's types.
//!
//! `kube::Api` would decode each response in full, and the code for that would stay resident in every agent. These
//! methods read only the new `resourceVersion`.

use std::marker::PhantomData;

use kube::{
    Resource,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, ValidationDirective},
    core::{Request, request},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    api::{Api, READ_DEADLINE, Versioned, WRITE_DEADLINE, decode, escape},
    error::ApiError,
};

const FIELD_MANAGER: &str = "extip";

#[derive(Clone)]
pub struct Collection<K> {
    api: Api,
    requests: Request,
    kind: PhantomData<K>,
}

#[derive(Deserialize)]
struct Items<T> {
    items: Option<Vec<T>>,
}

impl<K: Resource<DynamicType = ()>> Collection<K> {
    pub fn namespaced(api: &Api, namespace: &str) -> Self {
        Collection::at(api, &K::url_path(&(), Some(&escape(namespace))))
    }
}

/// Each write returns the object's new `resourceVersion`. A patch that has a `resourceVersion` is conditional on it.
impl<K> Collection<K> {
    /// For a custom resource, which k8s-openapi has no type for.
    pub fn at(api: &Api, path: &str) -> Self {
        Collection { api: api.clone(), requests: Request::new(path), kind: PhantomData }
    }

    /// Lists by name, so that the `get` permission is not needed.
    pub async fn find<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, ApiError> {
        let request = self.requests.list(&ListParams::default().fields(&format!("metadata.name={name}")));
        let request = request.map_err(|error| ApiError::failed(&error))?;
        let list: Items<T> = decode(&self.api.exchange(request, READ_DEADLINE).await?)?;
        Ok(list.items.into_iter().flatten().next())
    }

    pub async fn create(&self, object: &K) -> Result<String, ApiError>
    where
        K: Serialize,
    {
        let body = serde_json::to_vec(object).map_err(|error| ApiError::failed(&error))?;
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
        write(&self.api, self.requests.create(&params, body)).await
    }

    /// Sends a JSON merge patch.
    pub async fn merge(&self, name: &str, patch: &impl Serialize) -> Result<String, ApiError> {
        let request = self.requests.patch(name, &patch_params(), &Patch::Merge(patch));
        write(&self.api, request).await
    }

    /// Sends `patch`, or creates `object` if there is nothing to patch.
    pub async fn merge_or_create(&self, name: &str, patch: &impl Serialize, object: &K) -> Result<String, ApiError>
    where
        K: Serialize,
    {
        match self.merge(name, patch).await {
            Err(error) if error.code() == Some(404) => self.create(object).await,
            result => result,
        }
    }

    pub async fn patch_status(&self, name: &str, patch: &Patch<impl Serialize>) -> Result<String, ApiError> {
        write(&self.api, self.requests.patch_subresource("status", name, &patch_params(), patch)).await
    }

    pub async fn delete(&self, name: &str) -> Result<(), ApiError> {
        write(&self.api, self.requests.delete(name, &DeleteParams::default())).await.map(drop)
    }
}

async fn write(api: &Api, request: Result<http::Request<Vec<u8>>, request::Error>) -> Result<String, ApiError> {
    let request = request.map_err(|error| ApiError::failed(&error))?;
    let Versioned { metadata } = decode(&api.exchange(request, WRITE_DEADLINE).await?)?;
    Ok(metadata.resource_version)
}

fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(FIELD_MANAGER.into()),
        // We would not read the warnings, and looking for them costs the server another pass over each write.
        field_validation: Some(ValidationDirective::Ignore),
        ..PatchParams::default()
    }
}
