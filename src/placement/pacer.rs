//! Spreads ARP and NDP frames over time, the most urgent first.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use super::time::Moment;

/// Frames may bunch up by this much, so that a timer's coarseness does not lower the rate.
const BURST: Duration = Duration::from_millis(20);
/// Each broadcast wakes every agent on the link, so those that no traffic waits for leave together, this often at most.
const BUNCH: Duration = Duration::from_millis(8);
/// With this many probes waiting, each address gets fewer of them.
const BACKLOG: usize = 100;

/// What is to be said about an address. The frame is made when its turn comes, from the state then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Errand {
    Probe,
    Announce,
    /// A probe that carries our claim, which finds another holder without touching clients' caches.
    Claim,
    Yielded,
    Survey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Clients are losing traffic.
    Move,
    NewProbe,
    /// A new address answers clients even before this.
    NewAnnouncement,
    Repeat,
}

#[derive(Debug)]
pub struct Pacer {
    per_frame: Duration,
    /// When the frames sent so far will have been paid for.
    paid_at: Moment,
    queues: [VecDeque<(IpAddr, Errand)>; 4],
    last_bunch: Option<Moment>,
    pub last_backlog: Moment,
}

impl Errand {
    /// For marking on an address what is already queued for it.
    pub fn bit(self, urgency: Urgency) -> u16 {
        1 << (self as u16 * 2 + u16::from(urgency == Urgency::Move))
    }
}

impl Pacer {
    pub fn new(frames_per_second: u32) -> Self {
        let per_frame = Duration::from_secs(1) / frames_per_second.max(1);
        let (paid_at, queues, last_bunch, last_backlog) = Default::default();
        Pacer { per_frame, paid_at, queues, last_bunch, last_backlog }
    }

    pub fn push(&mut self, address: IpAddr, errand: Errand, urgency: Urgency) {
        self.queues[urgency as usize].push_back((address, errand));
    }

    pub fn pop(&mut self, now: Moment) -> Option<(IpAddr, Errand, Urgency)> {
        if self.has_backlog() {
            self.last_backlog = now;
        }
        if self.due(now)? > now {
            return None;
        }
        let urgencies = [Urgency::Move, Urgency::NewProbe, Urgency::NewAnnouncement, Urgency::Repeat];
        self.queues.iter_mut().zip(urgencies).find_map(|(queue, urgency)| {
            let (address, errand) = queue.pop_front()?;
            if queue.is_empty() {
                queue.shrink_to(BACKLOG);
            }
            if urgency != Urgency::Move {
                self.last_bunch = Some(now);
            }
            Some((address, errand, urgency))
        })
    }

    pub fn has_backlog(&self) -> bool {
        self.queues[Urgency::Move as usize].len() + self.queues[Urgency::NewProbe as usize].len() > BACKLOG
    }

    pub fn has_claims_waiting(&self) -> bool {
        self.queues[Urgency::NewAnnouncement as usize].back().is_some_and(|(_, errand)| *errand == Errand::Claim)
    }

    pub fn charge(&mut self, frames: u32, now: Moment) {
        self.paid_at = self.paid_at.max(now) + self.per_frame * frames;
    }

    pub fn due(&self, now: Moment) -> Option<Moment> {
        let waiting = self.queues.iter().any(|queue| !queue.is_empty());
        let can_wait = self.queues[Urgency::Move as usize].is_empty();
        let next_bunch = self.last_bunch.filter(|last| can_wait && *last != now).map_or(now, |last| last + BUNCH);
        waiting.then(|| next_bunch.max(now + self.paid_at.since(now + BURST)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_leave_in_bunches_unless_traffic_waits_for_them() {
        let (mut pacer, address) = (Pacer::new(5_000), IpAddr::from([198, 51, 100, 7]));
        let mut sent = Vec::new();
        for millisecond in 0..=8 {
            let now = Moment::default() + Duration::from_millis(millisecond);
            pacer.push(address, Errand::Probe, if millisecond == 3 { Urgency::Move } else { Urgency::NewProbe });
            sent.push(std::iter::from_fn(|| pacer.pop(now)).count());
        }
        assert_eq!(sent, [1, 0, 0, 1, 0, 0, 0, 0, 7]);
    }
}
