//! A node's links, as its own kernel shows them and as its peers read them in its report.

use std::net::{IpAddr, Ipv6Addr};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};

use super::{Name, mac::Mac};

/// The kernel's index of an interface. It means nothing on another node.
pub type LinkIndex = u32;

/// Every interface of this node but kube-proxy's `kube-ipvs0`, whose addresses are no one's claim.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: Vec<Link>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Link {
    #[serde(skip)]
    pub index: LinkIndex,
    pub name: Name,
    /// Set on Ethernet links that speak ARP; unset on loopback, NOARP and tunnel devices.
    pub mac: Option<Mac>,
    pub loopback: bool,
    /// Up, and able to pass frames.
    pub carrier: bool,
    /// The node's own addresses with their prefix lengths: all that lack our mark, IPv6 link-local aside.
    pub addresses: Vec<IpNetwork>,
    pub link_local: Option<Ipv6Addr>,
    /// Next hops of the default routes over this link, in both families.
    pub gateways: Vec<IpAddr>,
    /// Carries the best default route of IPv4.
    pub default_v4: bool,
    pub default_v6: bool,
    /// Named by `--iface`.
    pub named: bool,
}

impl Network {
    pub fn link(&self, index: LinkIndex) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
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

    /// The node's own address from which to ask for `target`. Without one, a question goes out as a probe.
    pub fn source_for(&self, target: IpAddr) -> Option<IpAddr> {
        match target {
            IpAddr::V4(_) => self.addresses.iter().find(|own| own.contains(target)).map(IpNetwork::ip),
            IpAddr::V6(_) => self.link_local.map(IpAddr::V6),
        }
    }

    /// The prefix length of the narrowest of this link's subnets that contains `address`.
    pub fn subnet_of(&self, address: IpAddr) -> Option<u8> {
        self.addresses.iter().filter(|subnet| subnet.contains(address)).map(IpNetwork::prefix).max()
    }
}

/// Picks the link for `address`: the one on its subnet, else the default route's.
///
/// `--iface` and a pool's `interfaces` each narrow the choice. A link that was asked for by name
/// needs neither a subnet nor a route.
pub fn choose_link<'a>(links: &'a [Link], address: IpAddr, interfaces: &[Name]) -> Option<&'a Link> {
    let any_named = links.iter().any(|link| link.named);
    let by_name = any_named || !interfaces.is_empty();
    let permitted = |link: &&Link| {
        (link.named || !any_named)
            && (interfaces.is_empty() || interfaces.contains(&link.name))
            && (by_name || !link.loopback)
    };
    let merit = |link: &Link| {
        let own_family = if address.is_ipv4() { link.default_v4 } else { link.default_v6 };
        (link.subnet_of(address), own_family, link.default_v4 || link.default_v6)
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
    fn names_narrow_the_choice() {
        let mut links = links();
        assert_eq!(chosen(&links, "198.51.100.7", &["vlan".into()]).unwrap(), "vlan");
        links[0].named = true;
        assert_eq!(chosen(&links, "198.51.100.7", &[]).unwrap(), "lo");
        assert_eq!(chosen(&links, "198.51.100.7", &["vlan".into()]), None);
    }
}
