//! Whether this node is the one that is cut off from a link.
//!
//! Any reply to us is proof of reachability: from a peer, a gateway, or a host that was lately heard on the link.

use std::{collections::VecDeque, net::IpAddr};

use crate::{
    model::{frame::Body, mac::Mac, network::Link},
    placement::{
        layer2::Outgoing,
        time::Moment,
        timers::{
            HOLD_DOWN, ISOLATION_CHECK, ISOLATION_WAIT, MUTE_MEMORY, SHARED_ISOLATION_CHECK, SLOW_ISOLATION_CHECK,
        },
    },
};

const NEIGHBOURS: usize = 3;
const GATEWAYS: usize = 2;

#[derive(Debug, Default)]
pub struct Isolation {
    last_reply: Option<Moment>,
    suspicion: Option<Suspicion>,
    /// After a long isolation our claims stay weak until then, because we may have taken what others hold.
    hold_down: Option<Moment>,
    next_shared_check: Moment,
    neighbours: VecDeque<(Mac, IpAddr)>,
    /// The latest that a pool has named for this link.
    pool_gateway: Option<IpAddr>,
}

/// No one has replied since then.
#[derive(Clone, Copy, Debug)]
struct Suspicion {
    since: Moment,
    next_check: Moment,
    /// A peer's frame has arrived all the same, so the fault is in our sending.
    peer_heard_at: Option<Moment>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum IsolationTimer {
    Check,
    HoldDownOver,
}

impl Isolation {
    /// Returns whether the suspicion is new.
    pub fn suspect(&mut self, now: Moment) -> bool {
        let is_new = self.suspicion.is_none();
        self.suspicion.get_or_insert(Suspicion { since: now, next_check: now, peer_heard_at: None });
        is_new
    }

    /// Returns whether this ends a suspicion.
    pub fn reply_heard(&mut self, now: Moment) -> bool {
        self.last_reply = Some(now);
        let suspicion = self.suspicion.take();
        // After a short isolation we hold only what we held before, so our claims are as good as they were.
        if suspicion.is_some_and(|suspicion| now.since(suspicion.since) >= ISOLATION_WAIT) {
            self.hold_down = Some(now + HOLD_DOWN);
        }
        suspicion.is_some()
    }

    pub fn peer_heard(&mut self, now: Moment) {
        self.suspicion.iter_mut().for_each(|suspicion| suspicion.peer_heard_at = Some(now));
    }

    pub fn is_suspected(&self) -> bool {
        self.suspicion.is_some()
    }

    pub fn has_reply_since(&self, since: Moment) -> bool {
        self.last_reply.is_some_and(|at| at >= since)
    }

    /// Returns false if a check has just been made, which then serves the caller too.
    pub fn start_shared_check(&mut self, now: Moment) -> bool {
        let is_due = self.next_shared_check <= now;
        if is_due {
            self.next_shared_check = now + SHARED_ISOLATION_CHECK;
        }
        is_due
    }

    pub fn extend_hold_down(&mut self, now: Moment) {
        self.hold_down = self.hold_down.map(|until| until.max(now + HOLD_DOWN / 2));
    }

    pub fn remember_neighbour(&mut self, mac: Mac, address: IpAddr) {
        self.neighbours.retain(|(known, _)| *known != mac);
        self.neighbours.truncate(NEIGHBOURS - 1);
        self.neighbours.push_front((mac, address));
    }

    pub fn remember_gateway(&mut self, gateway: IpAddr) {
        self.pool_gateway = Some(gateway);
    }

    pub fn is_cut_off(&self) -> bool {
        self.suspicion.is_some() || self.hold_down.is_some()
    }

    pub fn may_take_at(&self) -> Moment {
        self.suspicion.map_or(Moment::START, |suspicion| {
            suspicion.peer_heard_at.map_or(suspicion.since + ISOLATION_WAIT, |at| at + MUTE_MEMORY)
        })
    }

    pub fn due(&self) -> Option<Moment> {
        self.suspicion.map(|suspicion| suspicion.next_check).or(self.hold_down)
    }

    pub fn poll(&mut self, now: Moment) -> Option<IsolationTimer> {
        self.due().filter(|due| *due <= now)?;
        let Some(suspicion) = &mut self.suspicion else {
            self.hold_down = None;
            return Some(IsolationTimer::HoldDownOver);
        };
        // The only node left may go on checking for days.
        let is_recent = now.since(suspicion.since) < ISOLATION_WAIT;
        suspicion.next_check = now + if is_recent { ISOLATION_CHECK } else { SLOW_ISOLATION_CHECK };
        Some(IsolationTimer::Check)
    }

    /// The ARP and NDP requests of one check.
    pub fn requests(&self, link: &Link) -> impl Iterator<Item = Outgoing> {
        let gateways = link.gateways.iter().copied().chain(self.pool_gateway).take(GATEWAYS);
        let targets = gateways.map(|gateway| (Mac::BROADCAST, gateway)).chain(self.neighbours.iter().copied());
        targets.map(|(to, target)| Outgoing {
            to,
            body: Body::Request { source: link.source_for(target), target },
            tag: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_stay_weak_only_after_an_isolation_that_was_long_enough_to_take_something() {
        for (span, is_weak) in [(ISOLATION_WAIT / 2, false), (ISOLATION_WAIT, true)] {
            let mut isolation = Isolation::default();
            isolation.suspect(Moment::START);
            assert!(isolation.reply_heard(Moment::START + span));
            assert_eq!(isolation.is_cut_off(), is_weak);
            let timer = isolation.poll(Moment::START + span + HOLD_DOWN);
            assert_eq!((timer, isolation.is_cut_off()), (is_weak.then_some(IsolationTimer::HoldDownOver), false));
        }
    }
}
