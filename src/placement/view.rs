//! What the rest of the agent may ask of placement.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::{addresses::Addresses, context::Context, membership::Peer};
use crate::model::{
    Name,
    mac::Mac,
    network::{LinkIndex, Network},
    state::State,
};

#[derive(Clone, Copy)]
pub struct PlacementView<'a> {
    pub(super) addresses: &'a Addresses,
    pub(super) context: &'a Context,
}

impl<'a> PlacementView<'a> {
    /// The link of an address that this node holds, and whether it expires.
    pub fn binding(self, ip: IpAddr) -> Option<(LinkIndex, bool)> {
        self.addresses.get(ip)?.binding()
    }

    pub fn addresses(self) -> impl Iterator<Item = IpAddr> + use<'a> {
        self.addresses.rows().map(|(ip, _)| ip)
    }

    pub fn network(self) -> &'a Network {
        self.context.local.network()
    }

    /// How many addresses are in each state on this node.
    pub fn count_by_state(self) -> BTreeMap<State, usize> {
        let mut counts = BTreeMap::new();
        for status in self.addresses.rows().filter_map(|(_, row)| row.status.as_ref()) {
            *counts.entry(status.state).or_default() += 1;
        }
        counts
    }

    pub fn peer_with_mac(self, mac: Mac) -> Option<&'a Name> {
        let membership = &self.context.membership;
        Some(&membership.peer(membership.with_mac(mac)?)?.name)
    }

    /// This node hears no one on some link, or has only just begun to again.
    pub fn is_cut_off(self) -> bool {
        self.context.local.profile().links.iter().any(|link| self.context.detector.is_cut_off(link.index))
    }

    /// The other nodes whose agent runs, and that were not found dead on any link.
    pub fn peers_alive(self) -> usize {
        let dead: BTreeSet<_> = self.context.detector.dead_peers().collect();
        self.context.membership.peers().filter(|(id, peer)| !dead.contains(id) && !peer.agent_is_gone()).count()
    }

    /// False for a peer whose Lease has gone stale while ours is renewed.
    pub fn agent_runs(self, node: &str) -> bool {
        !self.context.membership.named(node).is_some_and(Peer::agent_is_gone)
    }

    /// Peers whose Leases this node should delete: they have no Node and no agent, and hold nothing any more.
    pub fn departed(self) -> Vec<Name> {
        let holds = |id| self.addresses.rows().any(|(_, row)| row.address.holder() == Some(id));
        self.context.membership.departed().filter(|(id, _)| !holds(*id)).map(|(_, peer)| peer.name.clone()).collect()
    }

    /// Whether `node`, whose Node object lists `ip`, has it only from extip: some agent holds the address, and that
    /// node's agent does not find it among the node's own.
    pub fn is_mistaken_by(self, node: &str, ip: IpAddr) -> bool {
        let membership = &self.context.membership;
        let links = match membership.named(node) {
            Some(peer) => &peer.report.profile.links,
            None if *node == **membership.own_name() => &self.network().links,
            None => return false,
        };
        let is_reported = || membership.peers().any(|(_, peer)| peer.report.holding(ip).is_some());
        // A new address is announced before it is reported.
        let is_announced = self.addresses.get(ip).is_some_and(|address| address.last_holder().is_some());
        !links.iter().any(|link| link.owns(ip)) && (self.binding(ip).is_some() || is_announced || is_reported())
    }
}
