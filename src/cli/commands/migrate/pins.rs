//! Finds the addresses that Services have today, and the Services that the switch would leave behind.

use std::collections::BTreeMap;

use super::objects::Objects;
use crate::{
    kubernetes::{manifest::CLASS, watch::PoolSpec},
    model::address::parse_address,
};

/// Each Service with the value of the annotation that pins its addresses.
pub fn collect(
    objects: &Objects,
    pools: &BTreeMap<String, PoolSpec>,
    losses: &mut Vec<String>,
) -> BTreeMap<String, String> {
    let pools: Vec<_> = pools.values().map(PoolSpec::rules).collect();
    let mut pins = BTreeMap::new();
    for service in &objects.services {
        let namespace = service["metadata"]["namespace"].as_str().unwrap_or("default");
        let name = format!("{namespace}/{}", service["metadata"]["name"].as_str().unwrap_or_default());
        let ingress = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
        let addresses = ingress.filter_map(|entry| parse_address(entry["ip"].as_str()?).ok());
        let (inside, outside): (Vec<_>, Vec<_>) =
            addresses.partition(|address| pools.iter().any(|pool| pool.contains(*address)));

        match service["spec"]["loadBalancerClass"].as_str().filter(|class| *class != CLASS) {
            Some(_) if inside.is_empty() => continue,
            Some(class) => losses.push(format!(
                "Service {name}: its loadBalancerClass {class}, which extip leaves alone; create it anew without one, with its address pinned"
            )),
            None => losses.extend(outside.iter().map(|address| format!("Service {name}: its address {address}, which is in none of these pools"))),
        }
        if !inside.is_empty() {
            pins.insert(name, inside.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
        }
    }
    pins
}
