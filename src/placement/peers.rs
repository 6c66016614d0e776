//! The other nodes, as the API server last showed them.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use super::{eligibility::Member, time::Moment};
use crate::{
    model::{Name, frame::Claim, mac::Mac, node::Node, report::Report},
    support::hash::{hash_text, mix},
};

pub type PeerId = u32;

/// The longest `leaseDurationSeconds` that an agent writes.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Peer {
    pub name: Name,
    pub hash: u64,
    pub node: Option<Arc<Node>>,
    pub report: Arc<Report>,
    /// Its place among all members in the order of their hashes.
    pub position: usize,
    renewed_at: Moment,
    patience: Duration,
    /// Our own renewals since its last one. Counting these, not time, means that an outage accuses no one.
    renewals_missed: u32,
    /// Its addresses were found to have expired.
    pub lapsed: bool,
    /// `report` is the last one seen, and no longer stored.
    report_deleted: bool,
    /// Its agent cannot write a newer report.
    report_stale: bool,
}

/// Every other node that has reported.
#[derive(Debug)]
pub struct Peers {
    by_id: BTreeMap<PeerId, Peer>,
    by_name: BTreeMap<Name, PeerId>,
    by_mac: BTreeMap<Mac, PeerId>,
    next_id: PeerId,
    ring_is_stale: bool,
    pub own_hash: u64,
    pub own_position: usize,
    /// The time between our own renewals.
    period: Duration,
    own_renewal: Option<Moment>,
    /// Agents that renew their Lease and have no report, with the end of each one's last renewal.
    unreported: BTreeMap<Name, Moment>,
}

impl Peers {
    pub fn new(own_name: &str, period: Duration) -> Self {
        let (by_id, by_name, by_mac) = Default::default();
        let own_hash = mix(hash_text(own_name));
        Peers {
            by_id,
            by_name,
            by_mac,
            next_id: 0,
            ring_is_stale: false,
            own_hash,
            own_position: 0,
            period,
            own_renewal: None,
            unreported: BTreeMap::new(),
        }
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.by_id.get_mut(&id)
    }

    pub fn id_of(&self, name: &str) -> Option<PeerId> {
        self.by_name.get(name).copied()
    }

    pub fn with_mac(&self, mac: Mac) -> Option<PeerId> {
        self.by_mac.get(&mac).copied()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (PeerId, &Peer)> + Clone {
        self.by_id.iter().map(|(id, peer)| (*id, peer))
    }

    /// Returns the peer and the report that this one replaces.
    pub fn set_report(&mut self, name: &Name, report: Arc<Report>, now: Moment) -> (PeerId, Arc<Report>) {
        let id = *self.by_name.entry(name.clone()).or_insert_with(|| {
            self.next_id += 1;
            self.ring_is_stale = true;
            self.next_id
        });
        let peer = self.by_id.entry(id).or_insert_with(|| Peer {
            name: name.clone(),
            hash: mix(hash_text(name)),
            node: None,
            report: Arc::default(),
            position: 0,
            renewed_at: now,
            patience: self.period * 3,
            renewals_missed: 0,
            lapsed: false,
            report_deleted: false,
            report_stale: false,
        });
        peer.report_deleted = false;
        self.unreported.remove(name);
        let old = std::mem::replace(&mut peer.report, report);
        if old.profile.links != peer.report.profile.links {
            self.by_mac.retain(|_, owner| *owner != id);
            self.by_mac.extend(peer.macs().map(|mac| (mac, id)));
        }
        (id, old)
    }

    pub fn report_deleted(&mut self, name: &str) {
        if let Some(peer) = self.id_of(name).and_then(|id| self.get_mut(id)) {
            // Deleting a node's Leases must get rid of it, whatever duration they had.
            (peer.report_deleted, peer.patience) = (true, peer.patience.min(LONGEST_TIMEOUT));
        }
    }

    pub fn set_stale(&mut self, name: &str, stale: bool) {
        if let Some(peer) = self.id_of(name).and_then(|id| self.get_mut(id)) {
            peer.report_stale = stale;
        }
    }

    /// Removes the peers that have neither a stored report nor an agent.
    pub fn remove_departed(&mut self) -> Vec<PeerId> {
        let departed = self.by_id.extract_if(.., |_, peer| peer.report_deleted && peer.is_gone(self.period));
        let departed: Vec<PeerId> = departed.map(|(id, _)| id).collect();
        if !departed.is_empty() {
            self.by_name.retain(|_, id| !departed.contains(id));
            self.by_mac.retain(|_, id| !departed.contains(id));
            self.ring_is_stale = true;
        }
        departed
    }

    /// Brings positions up to date after nodes came or went.
    pub fn arrange(&mut self) {
        if std::mem::take(&mut self.ring_is_stale) {
            let mut ring: Vec<&mut Peer> = self.by_id.values_mut().collect();
            ring.sort_unstable_by_key(|peer| peer.hash);
            self.own_position = ring.partition_point(|peer| peer.hash < self.own_hash);
            for (index, peer) in ring.into_iter().enumerate() {
                peer.position = index + usize::from(index >= self.own_position);
            }
        }
    }

    /// Returns whether the peer's agent had been given up on.
    pub fn renewed(&mut self, name: &str, patience: Duration, now: Moment) -> bool {
        let period = self.period;
        let Some((id, peer)) = self.id_of(name).and_then(|id| Some((id, self.by_id.get_mut(&id)?))) else {
            self.unreported.insert(name.into(), now + patience);
            return false;
        };
        // A machine that rejoined under a new name has the MACs that its old report still lists.
        self.by_mac.extend(peer.macs().map(|mac| (mac, id)));
        let was_gone = peer.is_gone(period);
        (peer.renewed_at, peer.patience, peer.renewals_missed, peer.lapsed) = (now, patience, 0, false);
        was_gone
    }

    /// Returns whether this gives up on some peer's agent.
    pub fn own_renewal_seen(&mut self, now: Moment) -> bool {
        self.own_renewal = Some(now);
        self.unreported.retain(|_, until| now < *until);
        let mut gave_up = false;
        for peer in self.by_id.values_mut() {
            let was_gone = peer.is_gone(self.period);
            peer.renewals_missed = peer.renewals_missed.saturating_add(1);
            gave_up |= !was_gone && peer.is_gone(self.period);
        }
        gave_up
    }

    /// Our own renewals come back to us and every agent has a report, so we would know of any node that has joined.
    pub fn in_touch(&self, now: Moment) -> bool {
        self.own_renewal.is_some_and(|at| now.since(at) <= self.period * 3) && self.unreported.is_empty()
    }

    pub fn agent_is_gone(&self, peer: &Peer) -> bool {
        peer.is_gone(self.period)
    }

    /// The strongest claim to `address` in any report.
    pub fn best_claim(&self, address: IpAddr) -> Option<(PeerId, Claim)> {
        let claims = self.iter().filter_map(|(id, peer)| Some((id, peer.claim(address)?)));
        claims.max_by_key(|(_, claim)| (!claim.cut_off, claim.term))
    }

    pub fn highest_term(&self, address: IpAddr) -> u32 {
        self.iter().filter_map(|(_, peer)| peer.claim(address)).map(|claim| claim.term).max().unwrap_or(0)
    }
}

impl Peer {
    pub fn member(&self) -> Member<'_> {
        Member { name: &self.name, node: self.node.as_deref(), profile: &self.report.profile }
    }

    /// What its report says, if it holds `address` as the only node.
    pub fn claim(&self, address: IpAddr) -> Option<Claim> {
        let entry = self.report.holding(address).filter(|entry| !entry.status.every_node)?;
        Some(Claim { term: entry.term, cut_off: self.report.is_cut_off(entry) })
    }

    /// No renewal or no current report reaches us, whether through its fault, ours or the API server's.
    pub fn is_silent(&self, now: Moment) -> bool {
        now.since(self.renewed_at) > self.patience || self.report_stale
    }

    pub fn renewed_since(&self, moment: Moment) -> bool {
        self.renewed_at > moment
    }

    fn macs(&self) -> impl Iterator<Item = Mac> {
        self.report.profile.links.iter().filter_map(|link| link.mac)
    }

    fn is_gone(&self, own_period: Duration) -> bool {
        self.lapsed || own_period.saturating_mul(self.renewals_missed) > self.patience.max(own_period * 3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::network::Link;

    #[test]
    fn a_peer_whose_report_is_deleted_stays_until_its_agent_is_gone() {
        let now = Moment::default();
        let mut peers = Peers::new("n1", Duration::from_secs(10));
        let (id, _) = peers.set_report(&"n2".into(), Arc::default(), now);

        peers.report_deleted("n2");
        assert!(peers.remove_departed().is_empty());

        while !peers.own_renewal_seen(now) {}
        assert_eq!((peers.remove_departed(), peers.id_of("n2")), (vec![id], None));
    }

    #[test]
    fn an_agent_without_a_report_means_that_not_every_peer_is_known() {
        let (period, now) = (Duration::from_secs(10), Moment::default());
        let mut peers = Peers::new("n1", period);
        peers.own_renewal_seen(now);

        peers.renewed("n2", period * 3, now);
        assert!(!peers.in_touch(now));

        peers.set_report(&"n2".into(), Arc::default(), now);
        assert!(peers.in_touch(now));
    }

    #[test]
    fn a_mac_that_two_reports_list_belongs_to_the_node_that_renews() {
        let (mac, period, now) = (Mac([2; 6]), Duration::from_secs(10), Moment::default());
        let mut report = Report::default();
        report.profile.links.push(Link { mac: Some(mac), ..Link::default() });
        let (mut peers, report) = (Peers::new("n1", period), Arc::new(report));
        let (renamed, _) = peers.set_report(&"new-name".into(), report.clone(), now);
        peers.set_report(&"old-name".into(), report, now);

        peers.renewed("new-name", period * 3, now);

        assert_eq!(peers.with_mac(mac), Some(renamed));
    }
}
