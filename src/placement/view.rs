//! What the rest of the agent may ask of placement.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::Bound,
    time::Duration,
};

use super::{addresses::Addresses, context::Context, membership::Peer};
use crate::model::{
    Name,
    bgp::{Route, RouteStage, SessionReport},
    mac::Mac,
    network::{Link, LinkIndex, Network},
    node::Node,
    report::{Report, Status},
    role::Role,
    rules::Rules,
    state::{Cause, State},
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

    /// The one node that holds an address, as far as this one knows. Unset while this one is binding it.
    pub fn holder(self, ip: IpAddr) -> Option<&'a Name> {
        let (address, membership) = (self.addresses.get(ip)?, &self.context.membership);
        match address.bound_on() {
            Some(_) => Some(membership.own_name()),
            None => Some(&membership.peer(address.holder()?)?.name),
        }
    }

    /// The link on which this node holds an address, or would.
    pub fn link_for(self, ip: IpAddr) -> Option<&'a Link> {
        self.network().link(self.addresses.get(ip)?.link(ip, self.context)?)
    }

    /// The link on which a peer would hold an address.
    pub fn peer_link_for(self, node: &str, ip: IpAddr) -> Option<&'a Link> {
        self.rules(ip)?.link(&self.report_of(node)?.profile.links, ip)
    }

    pub fn report_of(self, node: &str) -> Option<&'a Report> {
        Some(&self.context.membership.named(node)?.report)
    }

    pub fn peers(self) -> impl Iterator<Item = (&'a Name, Option<&'a Node>, &'a Report)> {
        self.context.membership.peers().map(|(_, peer)| (&peer.name, peer.node.as_deref(), &*peer.report))
    }

    /// The peer that holds the address by the reports, which come later than announcements on the link.
    pub fn reported_holder(self, ip: IpAddr) -> Option<&'a Name> {
        let membership = &self.context.membership;
        Some(&membership.peer(membership.best_claim(ip)?.0)?.name)
    }

    /// The peer's machine is off or out of reach, and not merely its agent.
    pub fn is_down(self, node: &str) -> bool {
        let Context { membership, detector, .. } = self.context;
        membership.id_of(node).is_some_and(|id| detector.dead_peers().any(|dead| dead == id))
            || membership.named(node).is_some_and(|peer| peer.agent_is_gone() && membership.node_is_down(peer))
    }

    pub fn addresses(self) -> impl Iterator<Item = IpAddr> + use<'a> {
        self.addresses.rows().map(|(ip, _)| ip)
    }

    pub fn rules(self, ip: IpAddr) -> Option<&'a Rules> {
        self.addresses.get(ip)?.rules()
    }

    /// The addresses that may be bound, from `start` on and in order.
    pub fn rules_from(self, start: Bound<IpAddr>) -> impl Iterator<Item = (IpAddr, &'a Rules)> {
        self.addresses.starting_at(start).filter_map(|(ip, address)| Some((ip, address.rules()?)))
    }

    pub fn role(self) -> Role {
        self.context.role
    }

    pub fn network(self) -> &'a Network {
        self.context.local.network()
    }

    /// How many addresses are in each state on this node.
    pub fn count_by_state(self) -> BTreeMap<State, usize> {
        let mut counts = BTreeMap::new();
        for (ip, status) in self.statuses() {
            let is_unsent = |route: &Route| route.stage == RouteStage::Announced && !route.is_sent(ip, self.sessions());
            let state = if status.route.as_ref().is_some_and(is_unsent) { State::NotAnnounced } else { status.state };
            *counts.entry(state).or_default() += 1;
        }
        counts
    }

    pub fn statuses(self) -> impl Iterator<Item = (IpAddr, &'a Status)> {
        self.addresses.rows().filter_map(|(ip, row)| Some((ip, row.status.as_deref()?)))
    }

    /// This node's BGP sessions, as its report has them.
    pub fn sessions(self) -> &'a [SessionReport] {
        &self.context.sessions
    }

    /// Every address has been reviewed since it last changed.
    pub fn is_up_to_date(self) -> bool {
        !self.addresses.has_reviews_waiting()
    }

    /// An address from an earlier agent is on the loopback, and nothing has said yet whether it is routed.
    pub fn may_have_unknown_routes(self) -> bool {
        let is_loopback = |(link, _)| self.network().link(link).is_some_and(|link| link.loopback);
        self.addresses
            .rows()
            .any(|(_, row)| row.address.rules().is_none() && row.address.binding().is_some_and(is_loopback))
    }

    pub fn holds_any(self) -> bool {
        self.context.held > 0
    }

    pub fn is_shutting_down(self) -> bool {
        self.context.membership.own_node().is_some_and(|node| node.is_shutting_down)
    }

    /// This node must give up some address, and waits for its successor to bind it or for routers to stop using it.
    pub fn is_draining(self) -> bool {
        self.statuses().any(|(_, status)| {
            (status.state, status.cause) == (State::Offered, Some(Cause::Drained))
                || status.route.as_ref().is_some_and(|route| route.stage != RouteStage::Announced)
        })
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

    /// See [`Context::knows_every_peer`].
    pub fn knows_every_peer(self) -> bool {
        self.context.knows_every_peer()
    }

    pub fn heartbeat_period(self) -> Duration {
        self.context.membership.own_period()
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
