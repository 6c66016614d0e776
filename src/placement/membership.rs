//! Takes in what the API server says of the nodes: their objects, heartbeats and reports.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::{
    Placement,
    peers::PeerId,
    reporting::News,
    slot::{Hold, Known, Phase, Slot, Wish},
};
use crate::model::{
    Name,
    network::LinkIndex,
    node::Node,
    report::Report,
    state::{Cause, State},
};

/// How long nodes that start together wait for each other, so that the first does not take everything.
const GATHERING: Duration = Duration::from_secs(1);

impl Placement {
    pub(super) fn synced(&mut self) {
        self.synced = true;
        if !self.all_have_reported() {
            self.settled_at = self.now + GATHERING;
        }
    }

    pub(super) fn node_changed(&mut self, name: Name, node: Option<Arc<Node>>) {
        if let Some(peer) = self.peers.id_of(&name).and_then(|id| self.peers.get_mut(id)) {
            peer.node = node.clone();
        } else if name == self.config.node && node.as_ref().and_then(|node| node.restriction) != self.last_resort {
            self.last_resort = None;
        }
        match node {
            Some(node) => self.nodes.insert(name, node),
            None => self.nodes.remove(&name),
        };
        self.sweep.start();
    }

    pub(super) fn heartbeat(&mut self, name: &Name, patience: Duration) {
        let own = *name == self.config.node;
        if if own { self.peers.own_renewal_seen(self.now) } else { self.peers.renewed(name, patience, self.now) } {
            self.sweep.start();
        }
        if own {
            self.forget_departed_peers();
        }
    }

    pub(super) fn moves_requested(&mut self, moves: Vec<(IpAddr, Name)>) {
        let moves = moves.into_iter().collect();
        if self.moves != moves {
            self.moves = moves;
            self.sweep.start();
        }
    }

    pub(super) fn proxy_health(&mut self, healthy: bool) {
        if std::mem::replace(&mut self.profile.proxy_healthy, healthy) != healthy {
            self.reporting.note(News::Pressing);
            self.sweep.start();
        }
    }

    pub(super) fn report_arrived(&mut self, name: &Name, report: Option<Arc<Report>>) {
        match report {
            Some(_) if *name == self.config.node && self.synced => {}
            Some(report) if *name == self.config.node => self.recall(&report),
            Some(report) => self.peer_reported(name, report),
            // Someone deleted ours.
            None if *name == self.config.node => self.reporting.note(News::Pressing),
            None => {
                self.peers.report_deleted(name);
                self.forget_departed_peers();
            }
        }
    }

    /// A deleted report does not show that its node has left: the whole namespace may have been deleted.
    /// So the peer is kept, as in an outage of the API server, until its agent is known to be gone too.
    fn forget_departed_peers(&mut self) {
        for gone in self.peers.remove_departed() {
            self.liveness.retain(|(_, id)| id != gone);
            self.sweep.start();
        }
    }

    fn all_have_reported(&self) -> bool {
        self.nodes.keys().all(|name| *name == self.config.node || self.peers.id_of(name).is_some())
    }

    /// Our own report from before a restart has the terms and ages of what we adopted.
    fn recall(&mut self, report: &Report) {
        for entry in report.entries().filter(|entry| entry.status.state.is_held()) {
            if self.slots.get(&entry.address).is_some_and(|slot| matches!(slot.wish, Wish::Adopted { .. })) {
                self.with_slot(entry.address, |_, slot| {
                    slot.term = slot.term.max(entry.term);
                    if let Phase::Holding(hold @ Hold { cause: Cause::Adopted, .. }) = &mut slot.phase {
                        let cause = entry.status.cause.filter(|_| entry.status.state == State::Held);
                        (hold.term, hold.cause, slot.since) =
                            (hold.term.max(entry.term), cause.unwrap_or(hold.cause), entry.since);
                    }
                });
            }
        }
    }

    fn peer_reported(&mut self, name: &Name, report: Arc<Report>) {
        let is_new = self.peers.id_of(name).is_none();
        let (id, old) = self.peers.set_report(name, report.clone(), self.now);
        if is_new && let Some(peer) = self.peers.get_mut(id) {
            peer.node = self.nodes.get(name).cloned();
        }
        if self.now < self.settled_at && self.all_have_reported() {
            self.settled_at = self.now;
        }
        if is_new || old.profile != report.profile {
            self.liveness.forget_routes(Some(id));
            self.sweep.start();
        }
        for address in old.differences(&report) {
            let link = self.link_of(address);
            let dropped_under = old.holding(address).map(|entry| entry.term);
            self.with_slot(address, |this, slot| this.reported(address, slot, (link, id), dropped_under));
        }
    }

    /// A peer's report has changed for `address`. `before` is the term that it used to hold it under.
    fn reported(
        &mut self,
        address: IpAddr,
        slot: &mut Slot,
        (link, id): (Option<LinkIndex>, PeerId),
        before: Option<u32>,
    ) {
        let claim = self.peers.get(id).and_then(|peer| peer.claim(address));
        slot.term = slot.term.max(claim.map_or(0, |claim| claim.term));
        let is_dead = |id| link.is_some_and(|link| self.liveness.dead_since((link, id)).is_some());
        match (&mut slot.phase, claim) {
            (Phase::Holding(_), Some(claim)) => self.contest_report(address, slot, id, claim),
            (Phase::Holding(_), None) => {}
            (Phase::Away(away), Some(claim)) => {
                let convinces = match away.known {
                    Known::Peer { id: holder, term } if holder == id => claim.term > term,
                    Known::Peer { id: holder, term } => {
                        !is_dead(id) && (is_dead(holder) || (claim.term > term && !claim.cut_off))
                    }
                    Known::Ourselves { .. } => false,
                    Known::Nobody(_) | Known::Lapsed(_) | Known::Stranger(_) => true,
                };
                if convinces {
                    away.learn(Known::Peer { id, term: claim.term }, self.now);
                }
            }
            // The wire may have told us of a later term than this report knows.
            (Phase::Away(away), None) => {
                if matches!(away.known, Known::Peer { id: holder, term } if holder == id && before.is_some_and(|before| before >= term))
                {
                    away.learn(self.known_from_reports(address, Cause::NodeLost), self.now);
                }
            }
        }
    }
}
