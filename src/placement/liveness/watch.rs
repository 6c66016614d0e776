//! Whether one peer's kernel answers on one link.

use std::{net::IpAddr, time::Duration};

use crate::{
    model::{
        frame::{Body, Frame, Tag},
        mac::Mac,
        network::Link,
    },
    placement::time::{Moment, Timing},
};

/// All of these must fail after a miss. At 10% loss each way, that is once in two billion tries.
const RETRIES: u8 = 12;
/// A peer whose echo is blocked is asked by ARP or NDP, this many times more slowly: switches limit those.
const SLOWDOWN: u32 = 10;
const DEAD_PERIOD: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct Watch {
    pub route: Option<Route>,
    /// How many addresses we stand by for on this peer.
    pub standbys: u32,
    pub dead_since: Option<Moment>,
    pub due: Option<Moment>,
    /// A witness counts only if heard from this moment on.
    pub witness_from: Moment,
    pub echo: Echo,
    /// Probes sent since the last answer. Counting these, not time, means that our own stall accuses no one.
    unanswered: u8,
    /// Which of the route's paths the last echo took.
    path: usize,
    answered: Answered,
    /// The run before this one also got answers, but none to an echo.
    strike: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Echo {
    #[default]
    Untried,
    Works,
    Blocked,
}

/// Who answered a question in this run of retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answered {
    #[default]
    NoOne,
    /// Or a switch that answers for dead hosts.
    Kernel,
    Agent,
}

#[derive(Debug)]
pub struct Route {
    from: Mac,
    to: Mac,
    /// Our address and the peer's: IPv4 if we share a subnet, then IPv6 link-local.
    paths: Vec<(IpAddr, IpAddr)>,
}

pub enum Step {
    Sent,
    /// Half of the retries have failed: time to check that we are not the one who is cut off.
    WantsWitness,
    Died,
    Blocked,
}

impl Route {
    pub fn between(ours: &Link, theirs: &Link) -> Route {
        let own_v4 = ours.addresses.iter().filter(|own| own.is_ipv4());
        let mut v4 = own_v4.filter_map(|own| {
            // A host route is likely another tool's floating address, which may leave the peer at any time.
            let nearby = theirs.addresses.iter().filter(|other| own.contains(other.ip()));
            nearby.min_by_key(|other| !other.contains(own.ip())).map(|other| (own.ip(), other.ip()))
        });
        let v6 = ours.link_local.zip(theirs.link_local).map(|(own, other)| (own.into(), other.into()));
        let paths = v4.next().into_iter().chain(v6).filter(|_| theirs.mac.is_some()).collect();
        Route { from: ours.mac.unwrap_or_default(), to: theirs.mac.unwrap_or_default(), paths }
    }
}

impl Watch {
    /// False if the two nodes have no addresses on the link to speak with.
    pub fn is_usable(&self) -> bool {
        self.route.as_ref().is_some_and(|route| !route.paths.is_empty())
    }

    pub fn step(&mut self, now: Moment, timing: Timing, send: &mut impl FnMut(Frame)) -> Step {
        if let Some(since) = self.dead_since {
            self.unanswered = self.unanswered.wrapping_add(1);
            let asks_every = if now.since(since) < Duration::from_secs(30) { 2 } else { 16 };
            self.probe(self.unanswered.is_multiple_of(asks_every), send);
            self.due = Some(now + DEAD_PERIOD);
            return Step::Sent;
        }
        if self.unanswered > RETRIES {
            return self.conclude(now);
        }
        let blocked = self.echo == Echo::Blocked;
        // A question also refreshes the peer's neighbour entry for us, without which it cannot reply to an echo.
        self.probe(blocked || self.unanswered % 3 == 2, send);
        self.due = Some(match (self.unanswered, self.due) {
            _ if blocked => now + timing.retry * SLOWDOWN,
            // Timers fire up to two milliseconds late, which must not add up over a run.
            (1.., Some(planned)) => (planned + timing.retry).max(now + timing.retry / 2),
            _ => now + timing.first_wait,
        });
        self.unanswered += 1;
        if self.unanswered == RETRIES / 2 {
            self.witness_from = self.witness_from.min(now);
        }
        if self.unanswered >= RETRIES / 2 && self.unanswered.is_multiple_of(3) {
            Step::WantsWitness
        } else {
            Step::Sent
        }
    }

    /// An echo, to be seen by a peer that may be alive, which proves that our own link works.
    pub fn probe(&mut self, with_question: bool, send: &mut impl FnMut(Frame)) {
        let Some(route) = self.route.as_ref().filter(|route| !route.paths.is_empty()) else { return };
        // Retries take turns among the paths, and the one that is answered stays in use.
        self.path = (self.path + usize::from(self.unanswered > 0)) % route.paths.len();
        let (source, target) = route.paths[self.path];
        let frame = |body, tag| Frame { from: route.from, to: route.to, body, tag };
        if with_question {
            send(frame(Body::Request { source: Some(source), target }, Some(Tag::Agent)));
        }
        send(frame(Body::Echo { source, target }, None));
    }

    /// Returns whether the answer shows that the peer is alive.
    pub fn note_answer(&mut self, by: Answered, renews_lease: bool) -> bool {
        self.answered = self.answered.max(by);
        self.echo == Echo::Blocked || (self.dead_since.is_some() && (by == Answered::Agent || renews_lease))
    }

    /// Forgets any verdict and any run of retries.
    pub fn presume_alive(&mut self, now: Moment, timing: Timing) {
        (self.dead_since, self.unanswered, self.answered, self.strike) = (None, 0, Answered::NoOne, false);
        self.witness_from = Moment::NEVER;
        let period = if self.echo == Echo::Blocked { timing.echo * SLOWDOWN } else { timing.echo };
        self.due = (self.standbys > 0).then(|| now.next_multiple(period));
    }

    fn conclude(&mut self, now: Moment) -> Step {
        let enough = if self.echo == Echo::Works { Answered::Agent } else { Answered::Kernel };
        let alive = std::mem::take(&mut self.answered) >= enough;
        self.unanswered = 0;
        self.due = Some(now);
        if !alive {
            self.dead_since = Some(now);
            return Step::Died;
        }
        self.witness_from = Moment::NEVER;
        // One such run may be the end of a brief outage.
        if !std::mem::replace(&mut self.strike, true) {
            return Step::Sent;
        }
        self.echo = Echo::Blocked;
        Step::Blocked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(addresses: &[&str]) -> Link {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        Link { mac: Some(Mac([2; 6])), addresses, ..Link::default() }
    }

    /// From the first unanswered echo to the verdict, when every timer fires so late.
    fn time_to_verdict(lateness: Duration) -> Duration {
        let route = Route::between(&link(&["198.51.100.11/24"]), &link(&["198.51.100.12/24"]));
        let (mut watch, mut now) = (Watch { route: Some(route), ..Watch::default() }, Moment::default());
        while !matches!(watch.step(now, Timing::new(Duration::from_millis(300)), &mut drop), Step::Died) {
            now = watch.due.unwrap() + lateness;
        }
        now.since(Moment::default())
    }

    #[test]
    fn late_timers_neither_add_up_nor_take_away_the_time_to_answer() {
        let millis = Duration::from_millis;
        assert_eq!(time_to_verdict(millis(0)), millis(150));
        assert_eq!(time_to_verdict(millis(2)), millis(152));
        assert_eq!(time_to_verdict(millis(100)), millis(13 * 100 + 30 + 12 * 5));
    }

    #[test]
    fn echoes_go_to_the_peers_own_address_and_not_to_a_floating_one() {
        let theirs = link(&["198.51.100.5/32", "198.51.100.12/24"]);
        let route = Route::between(&link(&["198.51.100.11/24"]), &theirs);
        assert_eq!(route.paths, [([198, 51, 100, 11].into(), [198, 51, 100, 12].into())]);
    }
}
