//! MetalLB's objects and the Services that it serves, as far as a migration reads them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use crate::model::Name;

#[derive(Default)]
pub struct Objects {
    pub pools: Vec<ManifestObject<IpAddressPool>>,
    pub layer2: Vec<ManifestObject<Advertisement>>,
    pub bgp: Vec<ManifestObject<Advertisement>>,
    pub services: Vec<Value>,
    /// Sentences on the objects that have no equivalent.
    pub unsupported: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ManifestObject<Spec: Default> {
    pub metadata: ManifestMetadata,
    pub spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ManifestMetadata {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IpAddressPool {
    pub addresses: Vec<String>,
    pub auto_assign: Option<bool>,
    #[serde(rename = "avoidBuggyIPs")]
    pub avoid_buggy_ips: bool,
    pub service_allocation: Option<ServiceAllocation>,
    #[serde(flatten)]
    pub rest: BTreeMap<String, Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceAllocation {
    pub priority: u32,
    pub namespaces: Vec<Name>,
    pub namespace_selectors: Vec<LabelSelector>,
    pub service_selectors: Vec<LabelSelector>,
    #[serde(flatten)]
    pub rest: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Advertisement {
    pub ip_address_pools: Vec<String>,
    pub ip_address_pool_selectors: Vec<LabelSelector>,
    pub node_selectors: Vec<LabelSelector>,
    pub interfaces: BTreeSet<Name>,
    #[serde(flatten)]
    pub rest: BTreeMap<String, Value>,
}

impl Objects {
    /// Takes an object, a list of them, or anything else that shares a file with them.
    pub fn add(&mut self, mut object: Value, list_of: Option<&str>) -> anyhow::Result<()> {
        let kind = object["kind"].as_str().or(list_of).unwrap_or_default().to_owned();
        let name = object["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        if let Some(items) = if object.is_array() { Some(&mut object) } else { object.get_mut("items") } {
            let items = items.as_array_mut().map(std::mem::take).unwrap_or_default();
            return items.into_iter().try_for_each(|item| self.add(item, kind.strip_suffix("List")));
        }
        let of_metallb = object["apiVersion"].as_str().is_none_or(|version| version.starts_with("metallb.io/"));
        match kind.as_str() {
            "Service" if object["spec"]["type"] == "LoadBalancer" => self.services.push(object),
            "ConfigMap" if object["data"]["config"].as_str().is_some_and(|text| text.contains("address-pools")) => {
                self.unsupported.push(format!("ConfigMap {name}: {TOO_OLD}"));
            }
            _ if !of_metallb => {}
            "IPAddressPool" if name.is_empty() => bail!("an IPAddressPool has no metadata.name"),
            "IPAddressPool" => self.pools.push(read(object, &kind, &name)?),
            "L2Advertisement" => self.layer2.push(read(object, &kind, &name)?),
            "BGPAdvertisement" => self.bgp.push(read(object, &kind, &name)?),
            "BGPPeer" | "BFDProfile" | "Community" => {
                self.unsupported.push(format!("{kind} {name}: extip does not speak BGP"));
            }
            "AddressPool" => self.unsupported.push(format!("AddressPool {name}: {TOO_OLD}")),
            _ if kind.ends_with("Status") || kind.ends_with("State") || object["apiVersion"].is_null() => {}
            _ => bail!("{name} is of the kind {kind:?}, which MetalLB does not have"),
        }
        Ok(())
    }
}

const TOO_OLD: &str = "MetalLB no longer reads this format; convert it to an IPAddressPool first";

fn read<T: DeserializeOwned>(mut object: Value, kind: &str, name: &str) -> anyhow::Result<T> {
    drop_nulls(&mut object);
    serde_json::from_value(object).with_context(|| format!("cannot read {kind} {name}"))
}

/// The API server takes a key without a value as absent, and so must we.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
