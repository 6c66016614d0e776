//! Notices when the addresses of a node without an agent expire.
//!
//! They share one expiry, so asking for any one of them tells about all.

use std::{net::IpAddr, ops::Bound, time::Duration};

use super::{
    Placement,
    liveness::WatchKey,
    slot::{Known, Phase, Slot},
    time::Moment,
};
use crate::model::{frame::Body, network::choose_link};

const PERIOD: Duration = Duration::from_millis(300);
const RETRIES: u8 = 8;

#[derive(Debug)]
pub struct Sentinel {
    pub due: Moment,
    /// The address asked for last. They take turns, since one that no other node could take never expires.
    address: Option<IpAddr>,
    unanswered: u8,
}

impl Sentinel {
    pub fn new(now: Moment) -> Self {
        Sentinel { due: now.next_multiple(PERIOD), address: None, unanswered: 0 }
    }
}

impl Placement {
    pub(super) fn poll_sentinels(&mut self) {
        let due: Vec<WatchKey> =
            self.sentinels.iter().filter(|(_, sentinel)| sentinel.due <= self.now).map(|(key, _)| *key).collect();
        for key in due {
            let Some(mut sentinel) = self.sentinels.remove(&key) else { continue };
            if sentinel.unanswered > RETRIES {
                self.lapse(key);
                sentinel = Sentinel::new(self.now);
            } else if self.ask_sentinel(key, &mut sentinel).is_none() {
                sentinel = Sentinel::new(self.now);
            }
            self.sentinels.insert(key, sentinel);
        }
    }

    pub(super) fn sentinel_answered(&mut self, key: WatchKey, address: IpAddr) {
        // In an outage every Lease is silent, and all of them together get one peer's share of frames.
        let sharing = if self.peers.in_touch(self.now) { 1 } else { self.sentinels.len() as u32 };
        if let Some(sentinel) = self.sentinels.get_mut(&key).filter(|sentinel| sentinel.address == Some(address)) {
            (sentinel.unanswered, sentinel.due) = (0, self.now + PERIOD * sharing);
        }
    }

    fn ask_sentinel(&mut self, key: WatchKey, sentinel: &mut Sentinel) -> Option<()> {
        let peer = self.peers.get(key.1)?;
        let in_doubt = peer.is_silent(self.now) || !self.liveness.can_judge(key);
        if !in_doubt || self.liveness.dead_since(key).is_some() {
            return None;
        }
        let is_theirs = |slot: &Slot| slot.away().is_some_and(|away| away.standing_by == Some(key));
        if sentinel.unanswered == 0 {
            let after = self.slots.iter_from(sentinel.address.map_or(Bound::Unbounded, Bound::Excluded));
            sentinel.address =
                after.chain(self.slots.iter()).find(|(_, slot)| is_theirs(slot)).map(|(address, _)| address);
        }
        let target = sentinel.address?;
        let rules = self.slots.get(&target).filter(|slot| is_theirs(slot))?.rules()?;
        let mac = choose_link(&peer.report.profile.links, target, &rules.interfaces)?.mac?;
        self.send(key.0, mac, Body::Request { source: None, target }, None);
        // Slower than a run of echoes, so that a dead node is found dead first.
        sentinel.due = self.now + self.timing.retry * if sentinel.unanswered == 0 { 6 } else { 2 };
        sentinel.unanswered += 1;
        Some(())
    }

    fn lapse(&mut self, (_, id): WatchKey) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.lapsed = true;
        }
        let is_theirs = |slot: &Slot| slot.away().is_some_and(|away| away.known.is_peer(id));
        self.with_slots(is_theirs, |this, slot| {
            if let Phase::Away(away) = &mut slot.phase {
                away.learn(Known::Lapsed(id), this.now);
            }
        });
        self.sweep.start();
    }
}
