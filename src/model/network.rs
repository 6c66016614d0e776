//! A node's links, as its own kernel shows them and as its peers read them in its report.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::{Name, mac::Mac};

/// The kernel's index of an interface. It means nothing on another node.
pub type LinkIndex = u32;

/// The kernel allows no deeper stack of interfaces, such as a port in a bond in a bridge.
const DEEPEST_STACK: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    /// Every interface of this node, in the order of their indices.
    pub links: Vec<Link>,
    /// How often each link's MAC has changed. Clients may have learned one that came and went between two `Network`s.
    pub mac_changes: BTreeMap<LinkIndex, u32>,
    /// `--iface` is set, and none of its interfaces exists at the moment.
    pub named_links_missing: bool,
    /// The addresses that `extip vip` holds or has reserved on this node. Only the agent's worker lists them.
    pub control_plane: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Link {
    #[serde(skip)]
    pub index: LinkIndex,
    pub name: Name,
    /// The bridge or bond that this link is a port of. A packet socket on a port hears nothing.
    #[serde(skip)]
    pub master: Option<LinkIndex>,
    /// The ports of this bridge or bond that a pool names. It serves in their place.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Name>,
    /// Set on Ethernet links that speak ARP; unset on loopback, NOARP and tunnel devices.
    pub mac: Option<Mac>,
    /// The MACs of a bond's ports. In balance-alb and balance-tlb mode it sends from those too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub port_macs: Vec<Mac>,
    pub loopback: bool,
    /// Up, and able to pass frames.
    pub carrier: bool,
    /// The node's own addresses with their prefix lengths: all without a mark of extip, IPv6 link-local aside.
    pub addresses: Vec<IpNetwork>,
    /// Further subnets that a route without a next hop puts on this link.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<IpNetwork>,
    pub link_local: Option<Ipv6Addr>,
    /// Next hops of the default routes over this link, in both families.
    pub gateways: Vec<IpAddr>,
    /// Carries the best default route of IPv4.
    pub default_v4: bool,
    pub default_v6: bool,
    /// `--iface` names it, or one of its ports.
    pub named: bool,
}

impl Network {
    pub fn link(&self, index: LinkIndex) -> Option<&Link> {
        self.links.binary_search_by_key(&index, |link| link.index).ok().map(|found| &self.links[found])
    }

    /// The link itself, or the topmost bridge or bond that it is a port of.
    pub fn master_of<'a>(&'a self, link: &'a Link) -> &'a Link {
        std::iter::successors(Some(link), |link| self.link(link.master?)).take(DEEPEST_STACK).last().unwrap_or(link)
    }

    /// The links that could carry an address, given the names that pools use. Pods' links are not among them.
    pub fn candidates(&self, is_named_by_pool: impl Fn(&Name) -> bool) -> Vec<Link> {
        if self.named_links_missing {
            // Routed pools do without `--iface`.
            return self.links.iter().filter(|link| link.loopback && is_named_by_pool(&link.name)).cloned().collect();
        }
        let named: Vec<(&Link, &Name)> = (self.links.iter().filter(|link| is_named_by_pool(&link.name)))
            .map(|link| (self.master_of(link), &link.name))
            .collect();
        let candidate = |link: &Link| {
            let names = named.iter().filter(|(master, _)| master.index == link.index).map(|(_, name)| *name);
            let is_asked_for = link.named || names.clone().next().is_some();
            (link.master.is_none() && (is_asked_for || link.faces_a_network()))
                .then(|| Link { ports: names.filter(|name| **name != link.name).cloned().collect(), ..link.clone() })
        };
        self.links.iter().filter_map(candidate).collect()
    }

    /// The link on which something other than extip has put `address`.
    pub fn owner_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.owns(address))
    }

    pub fn is_gateway(&self, address: IpAddr) -> bool {
        self.links.iter().any(|link| link.gateways.contains(&address))
    }
}

impl Link {
    pub fn owns(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.ip() == address) || self.link_local.map(IpAddr::V6) == Some(address)
    }

    /// The node's own address from which to ask for `target`. Without one, a request goes out as a probe.
    pub fn source_for(&self, target: IpAddr) -> Option<IpAddr> {
        match target {
            IpAddr::V4(_) => self.addresses.iter().find(|own| own.contains(target)).map(IpNetwork::ip),
            IpAddr::V6(_) => self.link_local.map(IpAddr::V6),
        }
    }

    /// The prefix length of the narrowest subnet that contains `address`, by this link's addresses or routes.
    pub fn subnet_of(&self, address: IpAddr) -> Option<u8> {
        let subnets = self.addresses.iter().chain(&self.routes);
        subnets.filter(|subnet| subnet.contains(address)).map(IpNetwork::prefix).max()
    }

    pub fn macs(&self) -> impl Iterator<Item = Mac> {
        self.mac.into_iter().chain(self.port_macs.iter().copied())
    }

    pub fn is_called(&self, name: &Name) -> bool {
        self.name == *name || self.ports.contains(name)
    }

    /// False for a link that leads to one host at most, as a pod's does.
    pub fn faces_a_network(&self) -> bool {
        // A /30 has room for the node and one other host.
        let has_subnet = self.addresses.iter().any(|own| host_bits(*own) > 2) || !self.routes.is_empty();
        !self.loopback && (has_subnet || self.default_v4 || self.default_v6)
    }
}

pub fn host_bits(subnet: IpNetwork) -> u8 {
    (if subnet.is_ipv4() { 32 } else { 128 }) - subnet.prefix()
}

/// Picks the link for `address` among a node's candidates: the one on its subnet, else the default route's.
///
/// `--iface` and a pool's `interfaces` each narrow the choice. A link that was asked for by name
/// needs neither a subnet nor a route.
pub fn choose_link<'a>(links: &'a [Link], address: IpAddr, interfaces: &[Name]) -> Option<&'a Link> {
    let any_named = links.iter().any(|link| link.named);
    let by_name = any_named || !interfaces.is_empty();
    let permitted = |link: &&Link| {
        (link.named || !any_named)
            && (interfaces.is_empty() || interfaces.iter().any(|name| link.is_called(name)))
            && link.master.is_none()
            && (by_name || !link.loopback)
    };
    let merit = |link: &Link| {
        let own_family = if address.is_ipv4() { link.default_v4 } else { link.default_v6 };
        let subnet = link.subnet_of(address).map(|prefix| (prefix, link.carrier));
        (subnet, own_family, link.default_v4 || link.default_v6)
    };
    // Reversed, so that the first of equal links wins.
    let best = links.iter().rev().filter(permitted).max_by_key(|link| merit(link))?;
    (by_name || merit(best) != (None, false, false)).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links() -> Vec<Link> {
        let link = |name: &str, subnet: &str| Link {
            name: name.into(),
            addresses: subnet.parse().into_iter().collect(),
            ..Link::default()
        };
        vec![
            Link { loopback: true, ..link("lo", "127.0.0.1/8") },
            link("lan", "198.51.100.2/24"),
            Link { default_v4: true, ..link("wan", "192.0.2.2/24") },
            link("vlan", ""),
        ]
    }

    fn chosen(links: &[Link], address: &str, interfaces: &[Name]) -> Option<String> {
        choose_link(links, address.parse().unwrap(), interfaces).map(|link| link.name.to_string())
    }

    #[test]
    fn the_subnet_decides_and_then_the_default_route() {
        assert_eq!(chosen(&links(), "198.51.100.7", &[]).unwrap(), "lan");
        assert_eq!(chosen(&links(), "203.0.113.7", &[]).unwrap(), "wan");
        assert_eq!(chosen(&links(), "2001:db8::7", &[]).unwrap(), "wan");
        assert_eq!(chosen(&links()[..2], "203.0.113.7", &[]), None);
    }

    #[test]
    fn a_route_counts_as_a_subnet_and_of_two_links_on_one_the_one_with_carrier_wins() {
        let mut links = links();
        links[3].routes = vec!["203.0.113.0/24".parse().unwrap(), "198.51.100.0/24".parse().unwrap()];
        assert_eq!(chosen(&links, "203.0.113.7", &[]).unwrap(), "vlan");
        assert_eq!(chosen(&links, "198.51.100.7", &[]).unwrap(), "lan");
        links[3].carrier = true;
        assert_eq!(chosen(&links, "198.51.100.7", &[]).unwrap(), "vlan");
    }

    #[test]
    fn the_topmost_master_serves_for_a_port_and_pods_links_are_no_candidates() {
        let link = |index, name: &str, master, address: &str| Link {
            index,
            name: name.into(),
            master,
            addresses: address.parse().into_iter().collect(),
            ..Link::default()
        };
        let links = vec![
            link(1, "eth0", Some(2), "198.51.100.2/24"),
            link(2, "bond0", Some(3), ""),
            link(3, "br0", None, ""),
            link(4, "veth1", None, "10.244.0.1/32"),
            link(5, "veth2", None, "10.244.0.5/30"),
            link(6, "veth3", Some(3), ""),
        ];
        let network = Network { links, ..Network::default() };
        assert_eq!(network.candidates(|_| false), []);
        let candidates = network.candidates(|name| name == "eth0");
        assert_eq!(candidates, [Link { ports: vec!["eth0".into()], ..link(3, "br0", None, "") }]);
        assert_eq!(chosen(&candidates, "198.51.100.7", &["eth0".into()]).unwrap(), "br0");
    }

    #[test]
    fn names_narrow_the_choice() {
        let mut links = links();
        assert_eq!(chosen(&links, "198.51.100.7", &["vlan".into()]).unwrap(), "vlan");
        links[0].named = true;
        assert_eq!(chosen(&links, "198.51.100.7", &[]).unwrap(), "lo");
        assert_eq!(chosen(&links, "198.51.100.7", &["vlan".into()]), None);
    }
}
