//! The simulated network's addresses. A host is a node, the router or the foreign host, by its index.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;

use crate::model::{
    mac::Mac,
    network::{Link, LinkIndex, Network},
};

/// Every node holds the addresses on this link.
pub const LOOPBACK: LinkIndex = 1;
/// Nodes have addresses of both families here, and the default route.
pub const LAN: LinkIndex = 2;
/// Nodes have only routes and an IPv6 link-local address here.
pub const VLAN: LinkIndex = 3;
pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));

pub fn mac_of(host: usize, link: LinkIndex) -> Mac {
    Mac([2, 0, 0, link as u8, (host >> 8) as u8, host as u8])
}

pub fn port_mac_of(host: usize, link: LinkIndex) -> Mac {
    variant(mac_of(host, link), 9)
}

/// Another MAC of the same host.
fn variant(Mac([a, _, c, d, e, f]): Mac, number: u8) -> Mac {
    Mac([a, number, c, d, e, f])
}

/// Gives a node's links new MACs, or new addresses, or the first ones again.
pub fn renumber(network: &mut Network, node: usize, new_macs: bool, new_addresses: bool) {
    for (link, first) in network.links.iter_mut().zip(self::network(node + usize::from(new_addresses) * 1_000).links) {
        link.mac = link.mac.map(|_| variant(mac_of(node, link.index), u8::from(new_macs)));
        (link.addresses, link.link_local) = (first.addresses, first.link_local);
    }
}

pub fn host_of(mac: Mac) -> usize {
    usize::from(mac.0[4]) << 8 | usize::from(mac.0[5])
}

/// The first address of a link's subnet in one family.
fn subnet(link: LinkIndex, ipv4: bool) -> IpNetwork {
    let (v4, v6) = match link {
        LAN => ("198.18.0.0/15", "2001:db8::/64"),
        VLAN => ("10.3.0.0/16", "2001:db8:3::/64"),
        _ => ("10.1.0.0/16", "2001:db8:1::/64"),
    };
    (if ipv4 { v4 } else { v6 }).parse().unwrap()
}

fn nth(subnet: IpNetwork, number: u32) -> IpAddr {
    match subnet.ip() {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + number).into(),
        IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + u128::from(number)).into(),
    }
}

pub fn service_address(link: LinkIndex, ipv4: bool, number: u32) -> IpAddr {
    nth(subnet(link, ipv4), 0x8000 + number)
}

/// A node's links, all with carrier.
pub fn network(node: usize) -> Network {
    let subnets = |link| [true, false].map(|ipv4| subnet(link, ipv4));
    let own = |subnet: IpNetwork| IpNetwork::new(nth(subnet, 2 + node as u32), subnet.prefix()).unwrap();
    let ethernet = |index, name: &str| Link {
        index,
        name: name.into(),
        mac: Some(mac_of(node, index)),
        port_macs: vec![port_mac_of(node, index)],
        carrier: true,
        link_local: Some(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, index as u16, 2 + node as u16)),
        ..Link::default()
    };
    let links = vec![
        Link { index: LOOPBACK, name: "lo".into(), loopback: true, carrier: true, ..Link::default() },
        Link {
            addresses: subnets(LAN).map(own).into(),
            gateways: vec![GATEWAY],
            default_v4: true,
            ..ethernet(LAN, "eth0")
        },
        Link { routes: subnets(VLAN).into(), ..ethernet(VLAN, "vlan0") },
    ];
    Network { links, ..Network::default() }
}
