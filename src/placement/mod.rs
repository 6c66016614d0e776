//! The third stage: decides which claimed addresses this node holds.
//!
//! It is pure. Events and the time go in, actions come out; there is no socket, clock or task here.
//! `docs/failover.md` gives the rules and their reasons.

mod conflict;
pub mod eligibility;
mod event;
mod hearing;
mod holding;
mod links;
mod liveness;
mod membership;
mod pacer;
mod peers;
mod probing;
mod ranking;
mod reporting;
mod review;
#[cfg(test)]
pub mod rig;
mod sentinel;
mod slot;
mod speaking;
mod taking;
#[cfg(test)]
mod tests;
mod time;
mod wishes;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use crate::support::interner::Interner;
use crate::{
    model::{
        Name,
        network::{LinkIndex, Network},
        node::Node,
        report::{Profile, Status},
        rules::Rules,
        state::State,
    },
    support::compact::CompactMap,
};
pub use event::{Action, Event, Notice};
use liveness::{Liveness, WatchKey};
use pacer::Pacer;
use peers::Peers;
use reporting::{News, Reporting};
use review::Sweep;
use sentinel::Sentinel;
use slot::{Probe, Slot};
pub use time::Moment;
use time::Timing;

#[derive(Clone, Debug)]
pub struct Config {
    pub node: Name,
    pub mode: Mode,
    pub failover_time: Duration,
    pub announce_rate: u32,
    /// The time between renewals of our Lease.
    pub heartbeat_period: Duration,
    /// For a dry run: sends nothing, and so finds no peer dead and no address in use.
    pub passive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Auto,
    OneNode,
    EveryNode,
}

pub struct Placement {
    config: Config,
    timing: Timing,
    now: Moment,
    /// Seconds since 1970, for the ages that reports show.
    pub wall_clock: u32,
    actions: VecDeque<Action>,

    network: Network,
    /// This node as its peers see it. It judges itself by the same data as they do.
    profile: Profile,
    /// Until then, a link that has lost its subnet or route may only be in the middle of a change.
    links_settled_at: Moment,
    /// Links that pools name, which are published even without an address.
    pool_links: BTreeSet<Name>,
    nodes: BTreeMap<Name, Arc<Node>>,
    peers: Peers,
    liveness: Liveness,
    sentinels: BTreeMap<WatchKey, Sentinel>,
    /// The first lists are in.
    synced: bool,
    /// Nothing new is taken before this, while nodes that start with us have yet to report.
    settled_at: Moment,
    moves: BTreeMap<IpAddr, Name>,

    slots: CompactMap<IpAddr, Box<Slot>>,
    surveys: BTreeMap<IpAddr, Probe>,
    held: usize,
    timers: BTreeSet<(Moment, IpAddr)>,
    dirty: VecDeque<IpAddr>,
    sweep: Sweep,
    pacer: Pacer,
    rules: Interner<Rules>,
    statuses: Interner<Status>,
    reporting: Reporting,
    last_resort: Option<State>,
}

impl Placement {
    pub fn new(config: Config) -> Self {
        let timing = Timing::new(config.failover_time);
        Placement {
            timing,
            now: Moment::default(),
            wall_clock: 0,
            actions: VecDeque::new(),
            network: Network::default(),
            profile: Profile::default(),
            links_settled_at: Moment::default(),
            pool_links: BTreeSet::new(),
            nodes: BTreeMap::new(),
            peers: Peers::new(&config.node, config.heartbeat_period),
            liveness: Liveness::new(timing),
            sentinels: BTreeMap::new(),
            synced: false,
            settled_at: Moment::default(),
            moves: BTreeMap::new(),
            slots: CompactMap::default(),
            surveys: BTreeMap::new(),
            held: 0,
            timers: BTreeSet::new(),
            dirty: VecDeque::new(),
            sweep: Sweep::default(),
            pacer: Pacer::new(config.announce_rate),
            rules: Interner::default(),
            statuses: Interner::default(),
            reporting: Reporting::new(),
            last_resort: None,
            config,
        }
    }

    /// Takes in an event. Decisions follow at the next `advance`.
    pub fn handle(&mut self, now: Moment, event: Event) {
        self.now = now;
        match event {
            Event::Found { address, link, expires } => self.found(address, link, expires),
            Event::Wanted(address, rules) => self.wanted(address, rules),
            Event::Unwanted(address) => self.unwanted(address),
            Event::Survey(address, interfaces) => self.survey(address, &interfaces),
            Event::Synced => self.synced(),
            Event::Node(name, node) => self.node_changed(name, node),
            Event::Report(name, report) => self.report_arrived(&name, report),
            Event::RewriteReport => self.reporting.note(News::Pressing),
            Event::ReportStale(name, stale) => self.peers.set_stale(&name, stale),
            Event::Heartbeat(name, patience) => self.heartbeat(&name, patience),
            Event::Moves(moves) => self.moves_requested(moves),
            Event::ProxyHealth(healthy) => self.proxy_health(healthy),
            Event::Network(network) => self.network_changed(network),
            Event::Bound(address) => self.bound(address),
            Event::BindFailed(address, error) => self.bind_failed(address, error),
            Event::Lost(address) => self.lost(address),
            Event::Expired => self.expired(),
            Event::Heard(link, frame) => self.heard(link, frame),
        }
        self.act_on_findings();
    }

    /// Does what is due, or a bounded part of it. Frames already received must be handled first.
    pub fn advance(&mut self, now: Moment) {
        self.now = now;
        self.peers.arrange();
        if self.pacer.has_claims_waiting() {
            self.liveness.prolong_aftermath(now);
        }
        self.liveness.advance(now, &self.profile.links);
        self.act_on_findings();
        self.poll_sentinels();
        self.review_some();
        self.speak();
    }

    /// When `advance` is next needed.
    pub fn due(&self) -> Option<Moment> {
        if !self.dirty.is_empty() || self.sweep.is_running() {
            return Some(self.now);
        }
        self.timer().into_iter().chain(self.pacer.due(self.now)).min()
    }

    /// When the next wait runs out. From then on, `advance` may take silence for an answer.
    pub fn timer(&self) -> Option<Moment> {
        let sentinel = self.sentinels.values().map(|sentinel| sentinel.due).min();
        [self.timers.first().map(|(due, _)| *due), self.liveness.due(), sentinel].into_iter().flatten().min()
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The link and expiry of an address that this node holds.
    pub fn binding(&self, address: IpAddr) -> Option<(LinkIndex, bool)> {
        self.slots.get(&address)?.hold().map(|hold| (hold.link, hold.expires))
    }

    /// Whether `node`, which calls `address` its own, has it only from us: an agent holds it, and
    /// that node's agent does not find it among the node's own.
    pub fn is_mistaken_by(&self, node: &str, address: IpAddr) -> bool {
        let links = match self.peers.id_of(node).and_then(|id| self.peers.get(id)) {
            Some(peer) => &peer.report.profile.links,
            None if *node == *self.config.node => &self.network.links,
            None => return false,
        };
        let held_by_peer = || self.peers.iter().any(|(_, peer)| peer.report.holding(address).is_some());
        // A new address is announced before it is reported.
        let heard_of = self.slots.get(&address).and_then(|slot| slot.away()?.known.peer()).is_some();
        !links.iter().any(|link| link.owns(address)) && (self.binding(address).is_some() || heard_of || held_by_peer())
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.slots.keys()
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// How many addresses are in each state on this node.
    pub fn census(&self) -> BTreeMap<State, usize> {
        let mut census = BTreeMap::new();
        for status in self.slots.values().filter_map(|slot| slot.status.as_ref()) {
            *census.entry(status.state).or_default() += 1;
        }
        census
    }

    /// The other nodes whose agent runs, and that were not found dead on any link.
    pub fn peers_alive(&self) -> usize {
        let dead: BTreeSet<_> = self.liveness.dead().collect();
        self.peers.iter().filter(|(id, peer)| !dead.contains(id) && !self.peers.agent_is_gone(peer)).count()
    }

    /// False for a peer whose Lease has gone stale while ours is renewed.
    pub fn agent_runs(&self, node: &str) -> bool {
        !self.peers.id_of(node).and_then(|id| self.peers.get(id)).is_some_and(|peer| self.peers.agent_is_gone(peer))
    }

    /// Peers with no Node and no agent, that hold nothing any more. Empty unless it is our turn to tidy up.
    pub fn departed(&self) -> Vec<Name> {
        let peers = self.peers.iter();
        if peers.clone().any(|(_, peer)| peer.name < self.config.node && !self.peers.agent_is_gone(peer)) {
            return Vec::new();
        }
        let holds = |id| self.slots.values().filter_map(|slot| slot.away()).any(|away| away.known.is_peer(id));
        let departed = peers.filter(|(id, peer)| peer.node.is_none() && self.peers.agent_is_gone(peer) && !holds(*id));
        departed.map(|(_, peer)| peer.name.clone()).collect()
    }
}
