//! One other node that runs an agent.

use std::{net::IpAddr, sync::Arc, time::Duration};

use crate::{
    model::{Name, frame::Claim, mac::Mac, node::Node, report::Report},
    placement::{time::Moment, timers::LONGEST_LEASE},
    support::hash::{hash_text, mix},
};

/// An agent is gone only after it has missed at least this many of our own renewals.
pub const MISSED_RENEWALS: u32 = 3;

/// Unique for as long as this agent runs. It means nothing on another node.
pub type PeerId = u32;

#[derive(Debug)]
pub struct Peer {
    pub name: Name,
    pub node: Option<Arc<Node>>,
    pub report: Arc<Report>,
    pub ring: RingPlace,
    /// When we last saw its Lease renewed, by our clock.
    pub renewed_at: Moment,
    /// The duration of its Lease.
    timeout: Duration,
    /// Our own renewals since its last one. We count these instead of time, so that an API outage accuses no one.
    renewals_missed: u32,
    own_period: Duration,
    /// An expiry probe found its addresses gone.
    pub(super) addresses_expired: bool,
    /// `report` is the last one that we saw, and is no longer stored.
    pub(super) report_is_deleted: bool,
    /// Its agent says that it cannot write a newer report.
    pub(super) report_is_stale: bool,
}

/// A member's place on the ring of all members, which is in the order of their names' hashes.
#[derive(Clone, Copy, Debug)]
pub struct RingPlace {
    pub hash: u64,
    pub position: usize,
}

impl RingPlace {
    pub(super) fn of(name: &str) -> Self {
        RingPlace { hash: mix(hash_text(name)), position: 0 }
    }
}

impl Peer {
    pub(super) fn new(name: &Name, node: Option<Arc<Node>>, own_period: Duration, now: Moment) -> Self {
        Peer {
            name: name.clone(),
            node,
            report: Arc::default(),
            ring: RingPlace::of(name),
            renewed_at: now,
            timeout: own_period * MISSED_RENEWALS,
            renewals_missed: 0,
            own_period,
            addresses_expired: false,
            report_is_deleted: false,
            report_is_stale: false,
        }
    }

    /// What its report says, if it holds `address` as the only node.
    pub fn claim(&self, address: IpAddr) -> Option<Claim> {
        let entry = self.report.holding(address).filter(|entry| !entry.status.every_node)?;
        Some(Claim { term: entry.term, cut_off: self.report.is_cut_off(entry) })
    }

    /// No renewal or no current report reaches us, whether through its fault, ours or the API server's.
    pub fn is_silent(&self, now: Moment) -> bool {
        now.since(self.renewed_at) > self.timeout || self.report_is_stale
    }

    /// Its Lease has gone stale while ours was renewed, or its addresses have expired.
    pub fn agent_is_gone(&self) -> bool {
        let timeout = self.timeout.max(self.own_period * MISSED_RENEWALS);
        self.addresses_expired || self.own_period.saturating_mul(self.renewals_missed) > timeout
    }

    /// Deleting a node's Leases must get rid of it, whatever duration they had.
    pub(super) fn report_deleted(&mut self) {
        (self.report_is_deleted, self.timeout) = (true, self.timeout.min(LONGEST_LEASE));
    }

    /// Returns whether its agent had been given up on.
    pub(super) fn renewed(&mut self, timeout: Duration, now: Moment) -> bool {
        let was_gone = self.agent_is_gone();
        (self.renewed_at, self.timeout, self.renewals_missed, self.addresses_expired) = (now, timeout, 0, false);
        was_gone
    }

    /// Returns whether this gives up on its agent.
    pub(super) fn miss_renewal(&mut self) -> bool {
        let was_gone = self.agent_is_gone();
        self.renewals_missed = self.renewals_missed.saturating_add(1);
        !was_gone && self.agent_is_gone()
    }

    pub(super) fn macs(&self) -> impl Iterator<Item = Mac> {
        self.report.profile.links.iter().filter_map(|link| link.mac)
    }
}
