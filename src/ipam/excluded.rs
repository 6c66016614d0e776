//! Addresses that belong to the network itself, and so are never handed out.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use crate::{
    kubernetes::store::Cluster,
    model::{Name, network::Link},
};

pub type Barred = BTreeMap<IpAddr, Bar>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bar {
    Node(Name),
    /// Put there by another program, such as kube-vip, and not listed by the Node.
    Interface(Name),
    Gateway,
    SubnetEnd,
    ApiServer,
}

/// Asks the Nodes, every agent's report, and our own links, which no report may have yet.
pub fn collect(cluster: &Cluster, node: &Name, links: &[Link], api_servers: &[IpAddr]) -> Barred {
    let mut barred: Barred = api_servers.iter().map(|address| (*address, Bar::ApiServer)).collect();
    let reported = cluster.reports.iter().map(|(node, published)| (node, &published.report.profile.links[..]));
    for (node, links) in reported.chain([(node, links)]) {
        for link in links.iter().filter(|link| !link.loopback) {
            barred.extend(link.gateways.iter().map(|gateway| (*gateway, Bar::Gateway)));
            for subnet in &link.addresses {
                // In IPv6 the first address is the routers' anycast address, and the last is ordinary.
                if subnet.prefix() < if subnet.is_ipv4() { 31 } else { 127 } {
                    barred.insert(subnet.network(), Bar::SubnetEnd);
                    barred.extend(subnet.is_ipv4().then(|| (subnet.broadcast(), Bar::SubnetEnd)));
                }
                barred.insert(subnet.ip(), Bar::Interface(node.clone()));
            }
        }
    }
    for node in cluster.nodes.values() {
        barred.extend(node.addresses.iter().map(|(address, _)| (*address, Bar::Node(node.name.clone()))));
    }
    barred
}

impl fmt::Display for Bar {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Bar::Node(node) => write!(out, "the address of node {node}"),
            Bar::Interface(node) => write!(out, "already on an interface of node {node}"),
            Bar::Gateway => out.write_str("the default gateway"),
            Bar::SubnetEnd => out.write_str("its subnet's network or broadcast address"),
            Bar::ApiServer => out.write_str("the API server's address"),
        }
    }
}
