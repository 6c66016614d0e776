//! What belongs to the node: its links, its own addresses and its default routes. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnetwork::IpNetwork;

use super::facts::{Address, DefaultRoute, Interface, Shape, Slot};
use crate::model::{
    Name,
    network::{Link, LinkIndex, Network},
};

/// kube-proxy keeps a copy of every Service address here. It is no one's claim.
const IPVS_LINK: &str = "kube-ipvs0";

#[derive(Default)]
pub struct Host {
    named: Vec<Name>,
    links: BTreeMap<LinkIndex, Interface>,
    addresses: BTreeMap<Slot, Address>,
    /// IPv4 subnets in which the node has, or once had, an address: DHCP may bring it back.
    subnets: BTreeSet<(LinkIndex, IpNetwork)>,
    routes: Vec<DefaultRoute>,
    changed: bool,
}

impl Host {
    pub fn new(named: &[Name]) -> Host {
        Host { named: named.to_vec(), ..Host::default() }
    }

    pub fn link(&self, index: LinkIndex) -> Option<&Interface> {
        self.links.get(&index)
    }

    pub fn link_name(&self, index: LinkIndex) -> Name {
        self.link(index).map_or_else(|| format!("interface {index}").into(), |link| link.name.clone())
    }

    /// Returns what was known of the link before.
    pub fn set_link(&mut self, link: Interface) -> Option<Interface> {
        if &*link.name == IPVS_LINK {
            return self.remove_link(link.index);
        }
        self.changed |= self.link(link.index) != Some(&link);
        self.links.insert(link.index, link)
    }

    pub fn remove_link(&mut self, index: LinkIndex) -> Option<Interface> {
        let link = self.links.remove(&index)?;
        self.addresses.retain(|slot, _| slot.link != index);
        self.subnets.retain(|(link, _)| *link != index);
        self.changed = true;
        Some(link)
    }

    pub fn link_indices(&self) -> BTreeSet<LinkIndex> {
        self.links.keys().copied().collect()
    }

    /// Returns whether this is news.
    pub fn set_address(&mut self, address: Address) -> bool {
        if address.slot.can_lead_subnet() {
            self.subnets.insert((address.slot.link, subnet(address.slot)));
        }
        let address = Address { lifetime: None, ..address };
        let news = self.addresses.insert(address.slot, address) != Some(address);
        self.changed |= news;
        news
    }

    /// Returns whether it was the node's.
    pub fn remove_address(&mut self, slot: Slot) -> bool {
        let known = self.addresses.remove(&slot).is_some();
        self.changed |= known;
        known
    }

    pub fn keep_addresses(&mut self, present: &BTreeSet<Slot>) {
        let before = self.addresses.len();
        self.addresses.retain(|slot, _| present.contains(slot));
        self.changed |= self.addresses.len() != before;
    }

    pub fn set_routes(&mut self, routes: Vec<DefaultRoute>) {
        self.changed |= self.routes != routes;
        self.routes = routes;
    }

    pub fn is_routed_over(&self, link: LinkIndex) -> bool {
        self.routes.iter().any(|route| route.link == link)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.keys().map(|slot| slot.address)
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<LinkIndex> {
        let (slot, _) = self.addresses.range(Slot { address, prefix: 0, link: 0 }..).next()?;
        (slot.address == address).then_some(slot.link)
    }

    pub fn ipv4_on(&self, link: LinkIndex) -> impl Iterator<Item = &Address> {
        self.addresses.values().take_while(|own| own.slot.address.is_ipv4()).filter(move |own| own.slot.link == link)
    }

    pub fn shape(&self, slot: Slot) -> Shape {
        if slot.address.is_ipv6() {
            return Shape::default();
        }
        if slot.can_lead_subnet() {
            // While ours leads the node's subnet, the node's own address gets no route of its own.
            return Shape { host_scope: false, prefix_route: self.subnets.contains(&(slot.link, subnet(slot))) };
        }
        // With no address of the node's ahead of it, only its scope keeps ours from being a source.
        let loopback = self.link(slot.link).is_some_and(|link| link.loopback);
        Shape { host_scope: loopback || !self.ipv4_on(slot.link).any(|own| own.global), prefix_route: false }
    }

    /// True once after each change.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn network(&self) -> Network {
        let mut links: BTreeMap<_, _> = self.links.iter().map(|(index, link)| (*index, self.describe(link))).collect();
        let (leading, following): (Vec<&Address>, _) = self.addresses.values().partition(|own| !own.secondary);
        for own in leading.into_iter().chain(following) {
            let Some(link) = links.get_mut(&own.slot.link) else { continue };
            match own.slot.address {
                IpAddr::V6(v6) if v6.is_unicast_link_local() => {
                    link.link_local = link.link_local.or((!own.tentative).then_some(v6));
                }
                _ => link.addresses.push(own.slot.cidr()),
            }
        }
        Network { links: links.into_values().collect() }
    }

    fn describe(&self, link: &Interface) -> Link {
        let best = |ipv4| self.routes.iter().filter(|route| route.ipv4 == ipv4).min_by_key(|route| route.metric);
        let routes = self.routes.iter().filter(|route| route.link == link.index);
        Link {
            index: link.index,
            name: link.name.clone(),
            mac: link.mac,
            loopback: link.loopback,
            carrier: link.carrier,
            gateways: routes.filter_map(|route| route.gateway).collect::<BTreeSet<_>>().into_iter().collect(),
            default_v4: best(true).is_some_and(|route| route.link == link.index),
            default_v6: best(false).is_some_and(|route| route.link == link.index),
            named: self.named.contains(&link.name),
            ..Link::default()
        }
    }
}

pub fn subnet(slot: Slot) -> IpNetwork {
    Slot { address: slot.cidr().network(), ..slot }.cidr()
}
