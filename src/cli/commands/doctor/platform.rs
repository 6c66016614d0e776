//! Checks of the service proxy and the CNI, each of which may treat our addresses as the node's own.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use super::{
    facts::DoctorFacts,
    finding::{CheckResult, or_ok},
    node::arp_links,
};
use crate::{
    cli::commands::output::some_of,
    model::{address::parse_address, network::Link},
};

/// Each IPVS proxy's dummy link, with the fault and the fix in that proxy's terms.
const IPVS_PROXIES: [(&str, &str, &str); 2] = [
    (
        "kube-ipvs0",
        "kube-proxy is in IPVS mode without strictARP",
        "set ipvs.strictARP: true in kube-proxy's configuration, and restart it",
    ),
    (
        "kube-dummy-if",
        "kube-router proxies Services, and ARP is not strict",
        "sysctl -w net.ipv4.conf.all.arp_ignore=1, as kube-router does at its start, and find what undid that",
    ),
];
const CILIUM_LINK: &str = "cilium_host";
/// The first flannel that passes over deprecated addresses, as ours are.
const FLANNEL_SKIPS_OURS: (u32, u32) = (0, 28);

/// An IPVS proxy puts every address on a dummy link of every node, and by default Linux answers ARP for those too.
pub fn ipvs(facts: &DoctorFacts) -> Vec<CheckResult> {
    let Some((_, fault, fix)) = IPVS_PROXIES.into_iter().find(|(link, ..)| facts.host.ipv4.contains_key(*link)) else {
        return vec![CheckResult::ok("no service proxy is in IPVS mode")];
    };
    let lax = arp_links(facts).filter(|link| !matches!(facts.ipv4(link).arp_ignore, 1 | 2));
    let lax = lax.map(|link| {
        CheckResult::fail(format!("{fault}, so this node answers on {} for every address", link.name), fix)
    });
    or_ok(lax.chain(node_ports(facts)), "IPVS mode answers ARP only for what the node holds")
}

/// Unless told otherwise, kube-proxy makes a virtual server for each node port on each address of the node.
fn node_ports(DoctorFacts { host, view, .. }: &DoctorFacts) -> Option<CheckResult> {
    let ports = view.cluster.services.values().flat_map(|service| service.ports.iter());
    let node_ports: BTreeSet<u16> = ports.filter_map(|port| port.node_port).collect();
    let is_served = |address, number| {
        view.claims.services(&view.cluster, address).any(|service| service.ports.iter().any(|port| port.port == number))
    };
    let surplus = host.virtual_servers.iter().copied().filter(|(address, port)| {
        host.held.contains(address) && node_ports.contains(port) && !is_served(*address, *port)
    });
    let addresses: BTreeSet<IpAddr> = surplus.map(|(address, _)| address).collect();
    (!addresses.is_empty()).then(|| {
        CheckResult::warn(
            format!("IPVS has a virtual server for every node port on {}", some_of(addresses)),
            "set nodePortAddresses in kube-proxy's configuration to [primary], or to ranges that leave out the pools",
        )
    })
}

/// Reads a line of /proc/net/ip_vs, such as `TCP  C6336432:0050 rr` or `UDP  [2001:0db8:…:0050]:0035 rr`.
pub fn virtual_server(line: &str) -> Option<(IpAddr, u16)> {
    let mut words = line.split_whitespace();
    words.next().filter(|protocol| ["TCP", "UDP", "SCTP"].contains(protocol))?;
    let (address, port) = words.next()?.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(v6) => parse_address(v6.strip_suffix(']')?).ok()?,
        None => Ipv4Addr::from_bits(u32::from_str_radix(address, 16).ok()?).into(),
    };
    Some((address, u16::from_str_radix(port, 16).ok()?))
}

pub fn cni(facts: &DoctorFacts) -> Vec<CheckResult> {
    or_ok(cilium(facts).into_iter().chain(flannel(facts)), "no sign that the CNI will take a Service's address")
}

/// Cilium masquerades to a link's public address if it has one, even where the node's own is private.
fn cilium(facts: &DoctorFacts) -> Vec<CheckResult> {
    if !facts.host.ipv4.contains_key(CILIUM_LINK) {
        return Vec::new();
    }
    let outranked = |(link, addresses): (&Link, Vec<IpAddr>)| {
        let has_public = |ipv4| link.addresses.iter().any(|own| own.is_ipv4() == ipv4 && is_public(own.ip()));
        let address = addresses.into_iter().find(|address| is_public(*address) && !has_public(address.is_ipv4()))?;
        (!link.loopback).then(|| {
            CheckResult::warn(
                format!(
                    "{address} is public and the node has no such address on {}, so Cilium's eBPF masquerading \
                     may send pods' traffic from it",
                    link.name
                ),
                "set bpf.masquerade=false in Cilium's values; kubelet's --node-ip does not prevent this",
            )
        })
    };
    facts.serving_links().into_iter().filter_map(outranked).collect()
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_shared_or_for_benchmarks = matches!(v4.octets(), [100, 64..128, ..] | [198, 18 | 19, ..]);
            !(v4.is_private() || v4.is_link_local() || v4.is_documentation() || is_shared_or_for_benchmarks)
        }
        IpAddr::V6(v6) => !(v6.is_unique_local() || matches!(v6.segments(), [0x2001, 0xdb8, ..])),
    }
}

fn flannel(facts: &DoctorFacts) -> Option<CheckResult> {
    let container = facts.api.containers.iter().flatten().find(|container| {
        let is_pinned = container.settings.iter().any(|setting| pins_flannel(setting));
        !is_pinned && flannel_version(&container.image).is_some_and(|version| version < FLANNEL_SKIPS_OURS)
    })?;
    Some(CheckResult::warn(
        format!(
            "the DaemonSet {} runs a flannel before 0.28, which may take a Service's address for the node's",
            container.owner
        ),
        "upgrade flannel, or set its --iface to the node's own address, as with --iface=$(POD_IP)",
    ))
}

fn flannel_version(image: &str) -> Option<(u32, u32)> {
    let (name, tag) = image.split('@').next()?.rsplit('/').next()?.split_once(':')?;
    let mut numbers = tag.trim_start_matches('v').split('.').map(str::parse);
    name.ends_with("flannel").then_some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Naming an interface does not pin the address: flannel still chooses among that interface's addresses.
fn pins_flannel(setting: &str) -> bool {
    let (name, value) = setting.split_once('=').unwrap_or_default();
    ["iface", "FLANNELD_IFACE"].contains(&name.trim_start_matches('-'))
        && (value.starts_with("$(") || parse_address(value).is_ok())
}
