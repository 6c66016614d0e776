//! What the port guard lets in through an address.

use std::net::IpAddr;

use super::index::Claims;
use crate::{
    kubernetes::store::{Cluster, Kind},
    model::{
        endpoints::Health,
        service::{Access, GuardPort, Port, Service},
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
) -> Option<Box<[GuardPort]>> {
    // Without permission to read endpoints we cannot tell a daemon from a backend, and keep serving.
    let lacks_endpoints = cluster.is_settled(Kind::EndpointSlices) && !cluster.has_listed(Kind::EndpointSlices);
    let is_here = |endpoint| endpoint == address || is_own(endpoint);
    let mut ports = Vec::new();
    for service in claims.services(cluster, address).filter(|service| service.is_proxied()) {
        if service.options.as_ref().is_some_and(|options| options.unguarded) {
            return None;
        }
        for port in service.ports.iter() {
            ports.push((port.protocol, port.port, Access::Open));
            // kube-proxy redirects or rejects all that comes to its Services' ports. Another proxy may not even run.
            if service.kube_proxy_skips(address)
                && !lacks_endpoints
                && !listens_on_host(cluster, service, port, is_here)
            {
                ports.push((port.protocol, port.port, Access::ProxyOnly));
            }
        }
    }
    ports.sort_unstable();
    ports.dedup();
    Some(ports.into())
}

/// True if what listens on this node at the Service's port is the Service's own endpoint.
fn listens_on_host(cluster: &Cluster, service: &Service, port: &Port, is_here: impl Fn(IpAddr) -> bool) -> bool {
    let at_same_port = |(name, number): &(_, u16)| *name == port.name && *number == port.port;
    let slices = cluster.slices_of(&service.key).filter(|slice| slice.ports.iter().any(at_same_port));
    let mut endpoints = slices.flat_map(|slice| slice.endpoints.iter());
    endpoints.any(|endpoint| endpoint.health != Health::NotReady && is_here(endpoint.address))
}
