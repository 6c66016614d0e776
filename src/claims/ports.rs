//! What the port guard lets in through an address.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use super::{
    cache::{HostListeners, ServiceCache},
    index::Claims,
};
use crate::{
    kubernetes::store::{Cluster, Kind},
    model::{
        endpoints::Health,
        service::{Access, GuardPort, Service},
    },
};

/// The ports that may reach the host through `address`, or `None` if a Service turns the guard off.
///
/// `is_own` recognises this node's own addresses, at which its hostNetwork pods listen.
pub fn open_ports(
    cluster: &Cluster,
    claims: &Claims,
    address: IpAddr,
    is_own: impl Fn(IpAddr) -> bool,
    cache: &mut ServiceCache,
) -> Option<Box<[GuardPort]>> {
    // Without permission to read endpoints we cannot tell a daemon from a backend, and keep serving.
    let lacks_endpoints = cluster.is_settled(Kind::EndpointSlices) && !cluster.has_listed(Kind::EndpointSlices);
    let (mut ports, mut lists) = (Vec::new(), 0);
    for service in claims.services(cluster, address).filter(|service| service.is_proxied()) {
        if service.options.as_ref().is_some_and(|options| options.unguarded) {
            return None;
        }
        // kube-proxy redirects or rejects all that comes to its Services' ports. Another proxy may not even run.
        let listeners = (service.kube_proxy_skips(address) && !lacks_endpoints).then(|| {
            let find = || host_listeners(cluster, claims, service, &is_own, &mut cache.items_read);
            &*cache.listeners.entry(service.key.clone()).or_insert_with(find)
        });
        let as_endpoint = Some(address).filter(|address| listeners.is_some_and(|it| it.contains_key(&Some(*address))));
        let key = (service.key.clone(), listeners.is_some(), as_endpoint);
        ports.extend_from_slice(cache.ports.entry(key).or_insert_with(|| {
            cache.items_read += service.ports.len();
            ports_of(service, address, listeners)
        }));
        lists += 1;
    }
    if lists > 1 {
        // This sort merges sorted runs in linear time.
        ports.sort();
        ports.dedup();
    }
    Some(ports.into())
}

/// Sorted. With `listeners`, a port is only for a proxy unless what listens on it here is the Service's own endpoint.
fn ports_of(service: &Service, address: IpAddr, listeners: Option<&HostListeners>) -> Vec<GuardPort> {
    let on_host: Option<BTreeSet<_>> = listeners.map(|listeners| {
        let slices = [None, Some(address)].into_iter().filter_map(|at| listeners.get(&at)).flatten();
        slices.flat_map(|ports| ports.iter()).map(|(name, number)| (name, *number)).collect()
    });
    let mut ports = Vec::new();
    for port in service.ports.iter() {
        if on_host.as_ref().is_some_and(|on_host| !on_host.contains(&(&port.name, port.port))) {
            ports.push((port.protocol, port.port, Access::ProxyOnly));
        }
        ports.push((port.protocol, port.port, Access::Open));
    }
    ports.sort_unstable();
    ports.dedup();
    ports
}

fn host_listeners(
    cluster: &Cluster,
    claims: &Claims,
    service: &Service,
    is_own: impl Fn(IpAddr) -> bool,
    items_read: &mut usize,
) -> HostListeners {
    let mut listeners = HostListeners::new();
    for slice in cluster.slices_of(&service.key) {
        for endpoint in slice.endpoints.iter() {
            *items_read += 1;
            let at = match endpoint.address {
                _ if endpoint.health == Health::NotReady => continue,
                address if is_own(address) => None,
                address if claims.is_claimed(address) => Some(address),
                _ => continue,
            };
            // Equal lists of ports are shared, and most Services have only one.
            let lists = listeners.entry(at).or_default();
            if lists.last().is_none_or(|last| !Arc::ptr_eq(last, &slice.ports)) {
                lists.push(slice.ports.clone());
            }
        }
    }
    listeners
}
