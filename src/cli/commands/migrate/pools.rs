//! Turns IPAddressPools, with the advertisements that cover them, into AddressPools.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde_json::Value;

use super::objects::{Advertisement, IpAddressPool, ManifestObject, Objects};
use crate::{
    kubernetes::watch::{PoolSpec, read_selector},
    model::selector::{Labels, Requirement, Selector, Test},
};

pub fn convert(objects: &Objects, losses: &mut Vec<String>) -> anyhow::Result<BTreeMap<String, PoolSpec>> {
    let mut converted = BTreeMap::new();
    for pool in &objects.pools {
        let name = &pool.metadata.name;
        let mut lose = |what: String| losses.push(format!("IPAddressPool {name}: {what}"));
        let layer2: Vec<_> = objects.layer2.iter().filter(|it| covers(&it.spec, pool)).map(|it| &it.spec).collect();
        match (layer2.is_empty(), objects.bgp.iter().any(|it| covers(&it.spec, pool))) {
            (true, true) => {
                lose("it is advertised only over BGP, which extip does not speak, so it is left out".to_owned());
                continue;
            }
            (false, true) => lose("its BGP advertisement; extip serves it on the local link only".to_owned()),
            (true, false) => lose("its silence; no advertisement covers it, but extip will answer for it".to_owned()),
            (false, false) => {}
        }
        let spec = spec(&pool.spec, &layer2, &mut lose);
        if let Some(fault) = spec.rules().fault {
            bail!("IPAddressPool {name}: {fault}");
        }
        let earlier = converted.insert(name.clone(), spec);
        let unique = earlier.is_none() || earlier.as_ref() == converted.get(name);
        ensure!(
            unique,
            "two different IPAddressPools are named {name}, and AddressPools have no namespace; rename one"
        );
    }
    for ManifestObject { metadata, spec } in &objects.layer2 {
        let absent = |name: &&String| !objects.pools.iter().any(|pool| pool.metadata.name == **name);
        let absent =
            spec.ip_address_pools.iter().filter(absent).map(|name| format!("its pool {name}, which was not found"));
        let lost = absent.chain(unknown(&spec.rest));
        losses.extend(lost.map(|what| format!("L2Advertisement {}: {what}", metadata.name)));
    }
    Ok(converted)
}

fn covers(advertisement: &Advertisement, pool: &ManifestObject<IpAddressPool>) -> bool {
    let Advertisement { ip_address_pools: names, ip_address_pool_selectors: selectors, .. } = advertisement;
    let labels: Labels = pool.metadata.labels.clone().into_iter().collect();
    (names.is_empty() && selectors.is_empty())
        || names.contains(&pool.metadata.name)
        || selectors.iter().any(|selector| read_selector(selector).is_ok_and(|selector| selector.matches(&labels)))
}

fn spec(pool: &IpAddressPool, layer2: &[&Advertisement], lose: &mut impl FnMut(String)) -> PoolSpec {
    let allocation = pool.service_allocation.clone().unwrap_or_default();
    unknown(&pool.rest).chain(unknown(&allocation.rest)).for_each(&mut *lose);

    // MetalLB takes the union of a pool's advertisements, so an unrestricted one makes the pool unrestricted.
    let (mut nodes, mut interfaces) = (Vec::new(), BTreeSet::new());
    if layer2.iter().all(|it| !it.node_selectors.is_empty()) {
        nodes.extend(layer2.iter().flat_map(|it| it.node_selectors.iter().cloned()));
    }
    if layer2.iter().all(|it| !it.interfaces.is_empty()) {
        interfaces.extend(layer2.iter().flat_map(|it| it.interfaces.iter().cloned()));
    }
    let differ = |one: &Advertisement, other: &Advertisement| {
        one.node_selectors != other.node_selectors && one.interfaces != other.interfaces
    };
    if layer2.iter().any(|one| layer2.iter().any(|other| differ(one, other))) {
        lose("which interface goes with which nodes; its L2Advertisements are merged".to_owned());
    }
    PoolSpec {
        gateways: Vec::new(),
        addresses: pool.addresses.clone(),
        exclude: Vec::new(),
        auto_assign: pool.auto_assign.filter(|automatic| !automatic),
        avoid_buggy_ips: pool.avoid_buggy_ips,
        priority: Some(allocation.priority).filter(|priority| *priority > 0),
        namespaces: allocation.namespaces,
        namespace_selector: any_of("namespaceSelectors", &allocation.namespace_selectors, lose),
        service_selector: any_of("serviceSelectors", &allocation.service_selectors, lose),
        node_selector: any_of("nodeSelectors", &nodes, lose),
        interfaces: interfaces.into_iter().collect(),
    }
}

/// One selector that matches what any of them does. Where there is none, the first, which errs on the narrow side.
fn any_of(field: &str, selectors: &[LabelSelector], lose: &mut impl FnMut(String)) -> Option<LabelSelector> {
    let first = selectors.first()?;
    let parsed: Vec<Selector> = selectors.iter().filter_map(|selector| read_selector(selector).ok()).collect();
    if parsed.iter().any(|selector| selector.0.is_empty()) {
        return Some(LabelSelector::default());
    }
    if selectors.iter().all(|selector| selector == first) {
        return Some(first.clone());
    }
    one_key(&parsed).or_else(|| {
        let others: Vec<_> = parsed.iter().skip(1).map(|selector| format!("\"{selector}\"")).collect();
        lose(format!("the {field} {}; a pool has one selector, and the first is kept", others.join(" and ")));
        Some(first.clone())
    })
}

/// Joins selectors that each list values of the same label.
fn one_key(selectors: &[Selector]) -> Option<LabelSelector> {
    let common = &selectors.first()?.0.first()?.key;
    let mut all = BTreeSet::new();
    for selector in selectors {
        match &selector.0[..] {
            [Requirement { key, test: Test::In(values) }] if key == common => all.extend(values.iter().cloned()),
            _ => return None,
        }
    }
    let values = Some(all.into_iter().collect());
    let expression = LabelSelectorRequirement { key: common.clone(), operator: "In".to_owned(), values };
    Some(LabelSelector { match_expressions: Some(vec![expression]), match_labels: None })
}

fn unknown(rest: &BTreeMap<String, Value>) -> impl Iterator<Item = String> {
    rest.keys().map(|field| match field.as_str() {
        "preferredNodeSelectors" => format!("{field}; annotate the Services with extip.io/preferred-nodes instead"),
        "serviceSelectors" => format!("{field}; extip serves every Service that has an address from the pool"),
        _ => format!("the field {field}, which extip does not know"),
    })
}
