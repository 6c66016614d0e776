//! All that a decision about one address may depend on, apart from that address's own state.

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    config::{Config, Holders, Mode},
    detection::Detector,
    layer2::Pacer,
    local::LocalNode,
    membership::{Membership, PeerId},
    ranking::{Ranking, rank},
    removals::RemovalCounts,
    time::Moment,
    timers::Timers,
};
use crate::model::{
    Name,
    mac::Mac,
    network::{Link, choose_link},
    rules::Rules,
};

/// Ownership only reads this. [`Placement`](super::Placement) alone changes it.
pub struct Context {
    pub now: Moment,
    pub mode: Mode,
    pub timers: Timers,
    pub local: LocalNode,
    pub membership: Membership,
    pub detector: Detector,
    pub pacer: Pacer,
    pub removals: RemovalCounts,
    /// What `extip rebalance` asks this node to hand over, and to whom.
    pub moves: BTreeMap<IpAddr, Name>,
    /// How many addresses this node holds.
    pub held: usize,
}

impl Context {
    pub fn new(config: Config) -> Self {
        let timers = Timers::new(config.failover_time);
        Context {
            now: Moment::START,
            mode: config.mode,
            timers,
            local: LocalNode::new(config.passive),
            membership: Membership::new(config.node, config.heartbeat_period),
            detector: Detector::new(timers),
            pacer: Pacer::new(config.announce_rate),
            removals: RemovalCounts::default(),
            moves: BTreeMap::new(),
            held: 0,
        }
    }

    /// The link that this node would hold an address on.
    pub fn link_for(&self, address: IpAddr, rules: &Rules) -> Option<&Link> {
        choose_link(&self.local.profile().links, address, &rules.interfaces)
    }

    /// A peer's MAC on the link that it would hold an address on.
    pub fn mac_of(&self, peer: PeerId, address: IpAddr, rules: &Rules) -> Option<Mac> {
        self.membership.peer(peer)?.mac_for(address, rules)
    }

    /// Echoes judge the peers only for an address that one node holds, on a link where we can send them.
    pub fn rank(&self, address: IpAddr, rules: &Rules, holder: Option<PeerId>, link: Option<&Link>) -> Ranking<'_> {
        let has_one_holder = self.mode.holders_on(link) == Holders::One;
        let link = link.map(|link| link.index).filter(|link| has_one_holder && self.local.can_send_on(*link));
        let status = link.map(|link| move |peer| self.detector.status((link, peer)));
        rank(address, rules, holder.filter(|_| has_one_holder), self.local.profile(), &self.membership, status)
    }
}
