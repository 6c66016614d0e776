//! What belongs to the node: its links, its own addresses and its routes. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnetwork::IpNetwork;

use super::facts::{AddressKey, AddressOptions, Interface, KernelAddress, LinkRoute};
use crate::model::{
    Name,
    network::{Link, LinkIndex, Network, host_bits},
};

/// The dummy links of kube-proxy and kube-router. Their state does not always show what they are: some installers bring
/// the first up, and the second may have only IPv6 addresses.
const KNOWN_PROXY_LINKS: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];
/// Each of a link's routes goes into the node's report.
const ROUTES_PER_LINK: usize = 64;

#[derive(Default)]
pub struct NodeNetwork {
    named: Vec<Name>,
    links: BTreeMap<LinkIndex, Interface>,
    addresses: BTreeMap<AddressKey, KernelAddress>,
    /// IPv4 subnets in which the node has, or once had, an address: DHCP may bring it back.
    subnets: BTreeSet<(LinkIndex, IpNetwork)>,
    routes: Vec<LinkRoute>,
    proxy_links: BTreeSet<LinkIndex>,
    mac_changes: BTreeMap<LinkIndex, u32>,
    changed: bool,
}

impl NodeNetwork {
    pub fn new(named: &[Name]) -> NodeNetwork {
        NodeNetwork { named: named.to_vec(), ..NodeNetwork::default() }
    }

    pub fn link(&self, index: LinkIndex) -> Option<&Interface> {
        self.links.get(&index)
    }

    pub fn link_name(&self, index: LinkIndex) -> Name {
        self.link(index).map_or_else(|| format!("interface {index}").into(), |link| link.name.clone())
    }

    /// Returns what was known of the link before.
    pub fn set_link(&mut self, link: Interface) -> Option<Interface> {
        self.changed |= self.link(link.index) != Some(&link);
        if self.link(link.index).is_some_and(|known| known.mac != link.mac) {
            let count = self.mac_changes.entry(link.index).or_default();
            *count = count.wrapping_add(1);
        }
        self.links.insert(link.index, link)
    }

    pub fn remove_link(&mut self, index: LinkIndex) -> Option<Interface> {
        let link = self.links.remove(&index)?;
        self.addresses.retain(|key, _| key.link != index);
        self.subnets.retain(|(link, _)| *link != index);
        self.proxy_links.remove(&index);
        self.mac_changes.remove(&index);
        self.changed = true;
        Some(link)
    }

    pub fn link_indices(&self) -> BTreeSet<LinkIndex> {
        self.links.keys().copied().collect()
    }

    /// A service proxy such as IPVS or kube-router copies every Service address to a dummy link, so that the kernel
    /// accepts its packets. Such a copy claims nothing: its link is down, or `scope link` keeps it out of routing.
    pub fn is_proxy_copy(&self, address: KernelAddress) -> bool {
        let KernelAddress { key, global, .. } = address;
        self.link(key.link).is_some_and(|link| {
            // An IPv6 address has no such scope, so the IPv4 addresses on its link decide.
            let is_unrouted = if key.address.is_ipv4() { !global } else { self.proxy_links.contains(&key.link) };
            let is_passive = link.dummy && host_bits(key.cidr()) == 0 && (!link.up || is_unrouted);
            KNOWN_PROXY_LINKS.contains(&&*link.name) || (is_passive && !self.named.contains(&link.name))
        })
    }

    /// Returns whether this copy is the first to show that its link is a service proxy's.
    pub fn note_proxy_copy(&mut self, address: KernelAddress) -> bool {
        address.key.address.is_ipv4() && !address.global && self.proxy_links.insert(address.key.link)
    }

    pub fn has_address(&self, key: AddressKey) -> bool {
        self.addresses.contains_key(&key)
    }

    /// Returns whether anything changed.
    pub fn set_address(&mut self, address: KernelAddress) -> bool {
        if address.key.can_be_primary() {
            self.subnets.insert((address.key.link, subnet(address.key)));
        }
        let address = KernelAddress { lifetime: None, ..address };
        let changed = self.addresses.insert(address.key, address) != Some(address);
        self.changed |= changed;
        changed
    }

    /// Returns whether it was the node's.
    pub fn remove_address(&mut self, key: AddressKey) -> bool {
        let known = self.addresses.remove(&key).is_some();
        self.changed |= known;
        known
    }

    pub fn keep_addresses(&mut self, present: &BTreeSet<AddressKey>) {
        let before = self.addresses.len();
        self.addresses.retain(|key, _| present.contains(key));
        self.changed |= self.addresses.len() != before;
    }

    pub fn set_routes(&mut self, routes: Vec<LinkRoute>) {
        self.changed |= self.routes != routes;
        self.routes = routes;
    }

    pub fn is_routed_over(&self, link: LinkIndex) -> bool {
        self.routes.iter().any(|route| route.link == link)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.keys().map(|key| key.address)
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<LinkIndex> {
        let (key, _) = self.addresses.range(AddressKey { address, prefix: 0, link: 0 }..).next()?;
        (key.address == address).then_some(key.link)
    }

    pub fn ipv4_on(&self, link: LinkIndex) -> impl Iterator<Item = &KernelAddress> {
        self.addresses.values().take_while(|own| own.key.address.is_ipv4()).filter(move |own| own.key.link == link)
    }

    pub fn options(&self, key: AddressKey) -> AddressOptions {
        if key.address.is_ipv6() {
            return AddressOptions::default();
        }
        if key.can_be_primary() {
            // While ours is the primary in the node's subnet, the node's own address gets no route of its own.
            return AddressOptions { host_scope: false, prefix_route: self.subnets.contains(&(key.link, subnet(key))) };
        }
        // With no address of the node's ahead of it, only its scope keeps ours from being a source.
        let loopback = self.link(key.link).is_some_and(|link| link.loopback);
        AddressOptions { host_scope: loopback || !self.ipv4_on(key.link).any(|own| own.global), prefix_route: false }
    }

    pub fn note_change(&mut self) {
        self.changed = true;
    }

    /// True once after each change.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn network(&self) -> Network {
        let mut links: BTreeMap<_, _> = self.links.iter().map(|(index, link)| (*index, self.describe(link))).collect();
        let (leading, following): (Vec<&KernelAddress>, _) = self.addresses.values().partition(|own| !own.secondary);
        for own in leading.into_iter().chain(following) {
            let Some(link) = links.get_mut(&own.key.link) else { continue };
            match own.key.address {
                IpAddr::V6(v6) if v6.is_unicast_link_local() => {
                    link.link_local = link.link_local.or((!own.tentative).then_some(v6));
                }
                _ => link.addresses.push(own.key.cidr()),
            }
        }
        for route in self.routes.iter().filter(|route| !route.is_default()) {
            // A tunnel's routes lead elsewhere; only a shared link has neighbours that could ask for an address.
            let Some(link) = links.get_mut(&route.link).filter(|link| link.mac.is_some()) else { continue };
            let repeats = |known: &IpNetwork| {
                known.prefix() == route.destination.prefix() && known.contains(route.destination.ip())
            };
            if link.routes.len() < ROUTES_PER_LINK && !link.addresses.iter().chain(&link.routes).any(repeats) {
                link.routes.push(route.destination);
            }
        }
        for port in self.links.values().filter(|port| port.permanent_mac.is_some()) {
            for index in self.links_above(port) {
                let Some(link) = links.get_mut(&index) else { continue };
                for mac in port.mac.into_iter().chain(port.permanent_mac) {
                    if !link.macs().any(|known| known == mac) {
                        link.port_macs.push(mac);
                    }
                }
            }
        }
        let (links, mac_changes) = (links.into_values().collect(), self.mac_changes.clone());
        let mut network = Network { links, mac_changes, ..Network::default() };
        let named = network.links.iter().filter(|link| self.named.contains(&link.name));
        let named: BTreeSet<LinkIndex> = named.map(|link| network.master_of(link).index).collect();
        network.links.iter_mut().for_each(|link| link.named = named.contains(&link.index));
        network.named_links_missing = named.is_empty() && !self.named.is_empty();
        network
    }

    /// The links whose frames may leave by `port`: its bond, and the VLANs and bridges on top of that.
    fn links_above(&self, port: &Interface) -> BTreeSet<LinkIndex> {
        let (mut above, mut next) = (BTreeSet::new(), Vec::from_iter(port.master));
        while let Some(index) = next.pop() {
            if above.insert(index) {
                next.extend(self.link(index).and_then(|link| link.master));
                next.extend(self.links.values().filter(|link| link.parent == Some(index)).map(|link| link.index));
            }
        }
        above
    }

    fn describe(&self, link: &Interface) -> Link {
        let defaults = self.routes.iter().filter(|route| route.is_default());
        let best = |ipv4| {
            defaults.clone().filter(|route| route.destination.is_ipv4() == ipv4).min_by_key(|route| route.metric)
        };
        let routes = defaults.clone().filter(|route| route.link == link.index);
        Link {
            index: link.index,
            name: link.name.clone(),
            mac: link.mac,
            loopback: link.loopback,
            carrier: link.carrier,
            gateways: routes.filter_map(|route| route.gateway).collect::<BTreeSet<_>>().into_iter().collect(),
            default_v4: best(true).is_some_and(|route| route.link == link.index),
            default_v6: best(false).is_some_and(|route| route.link == link.index),
            master: link.master,
            ..Link::default()
        }
    }
}

pub fn subnet(key: AddressKey) -> IpNetwork {
    AddressKey { address: key.cidr().network(), ..key }.cidr()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::mac::Mac;

    #[test]
    fn a_bond_and_the_links_on_top_of_it_know_the_macs_of_its_ports() {
        let mac = |last| Mac([2, 0, 0, 0, 0, last]);
        let link = |index, own| Interface { index, mac: Some(mac(own)), ..Interface::default() };
        let port = |index, own, permanent| Interface {
            master: Some(3),
            permanent_mac: Some(mac(permanent)),
            ..link(index, own)
        };
        let (bond, bridge, unrelated) = (link(3, 1), link(5, 5), link(7, 7));
        let vlan = Interface { parent: Some(3), master: Some(5), ..link(4, 1) };
        let pod = Interface { master: Some(5), ..link(6, 6) };
        let mut host = NodeNetwork::default();
        for link in [port(1, 1, 1), port(2, 2, 9), bond, vlan, bridge, pod, unrelated] {
            host.set_link(link);
        }
        let lasts = |link: &Link| link.port_macs.iter().map(|mac| mac.0[5]).collect::<Vec<_>>();
        let expected: [&[u8]; 7] = [&[], &[], &[2, 9], &[2, 9], &[1, 2, 9], &[], &[]];
        assert_eq!(host.network().links.iter().map(lasts).collect::<Vec<_>>(), expected);
    }
}
