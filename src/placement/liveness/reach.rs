//! Whether this node is the one that is cut off from a link.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use crate::{
    model::{
        frame::{Body, Frame},
        mac::Mac,
        network::Link,
    },
    placement::time::Moment,
};

/// How long a node that hears no one waits before it takes anything.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long its claims stay weak once it hears someone again: enough for all conflicts to be settled.
const AFTERMATH: Duration = Duration::from_secs(2);
const ASK_PERIOD: Duration = Duration::from_millis(250);
/// One call for a witness serves all the probes that are under way.
const CALL_GAP: Duration = Duration::from_millis(40);
const NEIGHBOURS: usize = 3;

/// A witness is anyone who answers us: a peer, the gateway, or a host that was lately heard on the link.
#[derive(Debug, Default)]
pub struct Reach {
    pub witnessed_at: Option<Moment>,
    doubt_since: Option<Moment>,
    weak_until: Option<Moment>,
    next_ask: Moment,
    next_call: Moment,
    neighbours: VecDeque<(Mac, IpAddr)>,
    /// The latest that a pool has named for this link.
    pub pool_gateway: Option<IpAddr>,
}

impl Reach {
    /// Returns whether the doubt is new.
    pub fn doubt(&mut self, now: Moment) -> bool {
        let is_new = self.doubt_since.is_none();
        if is_new {
            (self.doubt_since, self.next_ask) = (Some(now), now);
        }
        is_new
    }

    /// Returns whether this ends a doubt.
    pub fn witness(&mut self, now: Moment) -> bool {
        self.witnessed_at = Some(now);
        let doubted = self.doubt_since.take();
        // What we held before a doubt is no weaker for it, unless it lasted long enough for us to take more.
        if doubted.is_some_and(|since| now.since(since) >= PATIENCE) {
            self.weak_until = Some(now + AFTERMATH);
        }
        doubted.is_some()
    }

    pub fn may_call(&mut self, now: Moment) -> bool {
        let may = self.next_call <= now;
        if may {
            self.next_call = now + CALL_GAP;
        }
        may
    }

    pub fn prolong_aftermath(&mut self, now: Moment) {
        self.weak_until = self.weak_until.map(|until| until.max(now + AFTERMATH / 2));
    }

    pub fn remember(&mut self, mac: Mac, address: IpAddr) {
        self.neighbours.retain(|(known, _)| *known != mac);
        self.neighbours.truncate(NEIGHBOURS - 1);
        self.neighbours.push_front((mac, address));
    }

    pub fn is_cut_off(&self) -> bool {
        self.doubt_since.is_some() || self.weak_until.is_some()
    }

    pub fn may_take_at(&self) -> Moment {
        self.doubt_since.map_or(Moment::default(), |since| since + PATIENCE)
    }

    pub fn due(&self) -> Option<Moment> {
        if self.doubt_since.is_some() { Some(self.next_ask) } else { self.weak_until }
    }

    /// Returns whether it is time to look for a witness again.
    pub fn step(&mut self, now: Moment) -> bool {
        let Some(since) = self.doubt_since else {
            self.weak_until = None;
            return false;
        };
        // A lone survivor may stay in doubt for days.
        self.next_ask = now + if now.since(since) < PATIENCE { ASK_PERIOD } else { ASK_PERIOD * 8 };
        true
    }

    pub fn questions(&self, link: &Link) -> impl Iterator<Item = Frame> {
        let gateways =
            link.gateways.iter().copied().chain(self.pool_gateway).take(2).map(|gateway| (Mac::BROADCAST, gateway));
        gateways.chain(self.neighbours.iter().copied()).map(|(to, target)| Frame {
            from: link.mac.unwrap_or_default(),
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
    fn claims_stay_weak_only_after_a_doubt_that_was_long_enough_to_take_something() {
        for (span, weak) in [(PATIENCE / 2, false), (PATIENCE, true)] {
            let mut reach = Reach::default();
            reach.doubt(Moment::default());
            assert!(reach.witness(Moment::default() + span));
            assert_eq!(reach.is_cut_off(), weak);
        }
    }
}
