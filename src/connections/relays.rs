//! Works out, from the reports, where this node passes the packets of connections that it does not know.
//!
//! Every node does so for every address that is being handed over, so that whichever takes it next is ready.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{
    model::{Name, connections::Relay, network::Link, report::Report, state::State},
    placement::PlacementView,
};

/// The addresses that a node offers or drains, with the successor of an offer.
pub type HandedOver = BTreeMap<IpAddr, Option<Name>>;

pub fn handed_over(report: &Report) -> HandedOver {
    let Some(connections) = &report.connections else { return HandedOver::new() };
    let offers = report.entries().filter(|entry| entry.status.state == State::Offered);
    let draining = connections.draining.keys().map(|address| (*address, None));
    draining.chain(offers.map(|offer| (offer.address, offer.status.detail.clone()))).collect()
}

/// Most nodes are none.
#[derive(Default)]
pub struct FormerHolders(BTreeMap<Name, HandedOver>);

impl FormerHolders {
    /// Returns the addresses that the node had before.
    pub fn set(&mut self, node: &Name, addresses: HandedOver) -> Vec<IpAddr> {
        let before = if addresses.is_empty() { self.0.remove(node) } else { self.0.insert(node.clone(), addresses) };
        before.into_iter().flat_map(BTreeMap::into_keys).collect()
    }

    /// Forgets the nodes that have left the cluster, and returns their addresses.
    pub fn remove(&mut self, has_left: impl Fn(&Name) -> bool) -> impl Iterator<Item = IpAddr> {
        self.0.extract_if(.., move |node, _| has_left(node)).flat_map(|(_, addresses)| addresses.into_keys())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.0.values().flat_map(|addresses| addresses.keys().copied())
    }

    pub fn of(&self, address: IpAddr) -> impl Iterator<Item = &Name> {
        self.0.iter().filter(move |(_, addresses)| addresses.contains_key(&address)).map(|(node, _)| node)
    }

    /// `down` are the nodes that packets would get lost at.
    pub fn relay(&self, address: IpAddr, own: &Name, down: &BTreeSet<Name>, view: PlacementView) -> Option<Relay> {
        self.of(address).find(|node| !down.contains(*node))?;
        let successors = self.0.values().filter_map(|addresses| addresses.get(&address)?.as_ref());
        // A successor's announcement may come before the offer, and the old holder must not be skipped meanwhile.
        let reported = view.reported_holder(address).filter(|_| view.binding(address).is_none());
        let chain = self.of(address).chain(successors).chain(view.holder(address)).chain(reported);
        // A node without the rules would reset what is meant for a later one.
        let has_rules = |node: &&Name| view.report_of(node).is_some_and(|report| report.connections.is_some());
        let others = chain.filter(has_rules).filter(|node| !down.contains(*node));
        let hops = others.filter_map(|node| Some((node, next_hop(view.peer_link_for(node, address)?, address)?)));
        Some(relay(view.link_for(address)?, own, &hops.collect()))
    }
}

fn relay(link: &Link, own: &Name, others: &BTreeMap<&Name, IpAddr>) -> Relay {
    let next = others.iter().find(|(node, _)| **node > own);
    Relay { link: link.index, first: others.values().next().copied(), next: next.map(|(_, hop)| *hop) }
}

/// The address by which packets for `address` are sent to the node that has this link.
pub fn next_hop(link: &Link, address: IpAddr) -> Option<IpAddr> {
    let any_own = || link.addresses.iter().map(|own| own.ip()).find(|own| own.is_ipv4() == address.is_ipv4());
    link.mac.and(link.source_for(address).or_else(any_own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_visits_every_node_of_the_chain_and_ends_even_if_they_disagree_about_it() {
        let names = ["a", "b", "c", "d", "e"].map(Name::from);
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..500 {
            let (agree, common) = (round % 2 == 0, random.u8(..));
            let chains = names.each_ref().map(|_| if agree { common } else { random.u8(..) });
            let relay_of = |node: u8| {
                let others = (0..5).filter(|other| *other != node && chains[usize::from(node)] >> other & 1 == 1);
                let hops = others.map(|other| (&names[usize::from(other)], IpAddr::from([0, 0, 0, other])));
                relay(&Link::default(), &names[usize::from(node)], &hops.collect())
            };
            let (entry, node_at) =
                (random.u8(..5), |hop| (0..5).find(|node| Some(IpAddr::from([0, 0, 0, *node])) == hop));
            let path = std::iter::successors(node_at(relay_of(entry).first), |node| node_at(relay_of(*node).next));
            let path = Vec::from_iter(path.take(10));
            assert!(path.len() <= 5, "{path:?}");
            assert!(!agree || (0..5).all(|node| common >> node & 1 == 0 || node == entry || path.contains(&node)));
        }
    }
}
