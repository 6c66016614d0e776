//! Decodes an EndpointSlice.

use serde::Deserialize;

use super::{
    metadata::{RawMetadata, parse},
    names::Names,
};
use crate::{
    kubernetes::store::Object,
    model::{
        address::parse_address,
        endpoints::{Endpoint, Endpoints, Health, Slice},
        service::ServiceKey,
    },
    support::hash::hash_text,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawSlice {
    metadata: RawMetadata,
    endpoints: Option<Vec<RawEndpoint>>,
    ports: Option<Vec<RawSlicePort>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawEndpoint {
    addresses: Vec<String>,
    conditions: Conditions,
    node_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawSlicePort {
    name: Option<String>,
    port: Option<u16>,
}

pub fn decode(json: &str, names: &mut Names) -> Result<Object, String> {
    let RawSlice { metadata, endpoints, ports } = parse(json)?;
    let id = hash_text(&format!("{}/{}", metadata.namespace, metadata.name));
    let Some(service) = metadata.labels.get("kubernetes.io/service-name") else { return Ok(Object::Slice(id, None)) };
    let port = |raw: &RawSlicePort| Some((names.share(raw.name.as_deref().unwrap_or_default()), raw.port?));
    let ports = ports.iter().flatten().filter_map(port).collect::<Vec<_>>();
    let endpoints = endpoints.iter().flatten().filter_map(|raw| endpoint(raw, names)).collect::<Vec<_>>();
    let slice = Slice {
        service: ServiceKey::new(&metadata.namespace, service),
        ports: names.share_targets(&ports),
        endpoints: Endpoints::new(&endpoints),
    };
    Ok(Object::Slice(id, Some(slice)))
}

fn endpoint(raw: &RawEndpoint, names: &mut Names) -> Option<Endpoint> {
    let health = Health::of(raw.conditions.ready, raw.conditions.serving, raw.conditions.terminating);
    let address = parse_address(raw.addresses.first()?).ok()?;
    Some(Endpoint { address, node: raw.node_name.as_deref().map(|node| names.share(node)), health })
}
