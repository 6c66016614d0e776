//! Spreads ARP and NDP frames over time, the most urgent first, to stay within `--announce-rate`.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use crate::placement::{
    time::Moment,
    timers::{PACER_BATCH, PACER_BURST},
};

/// More probes and urgent announcements than this are a backlog.
const BACKLOG: usize = 100;

/// What is to be sent about an address. The frame is made when its turn comes, from the address's state then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PendingFrame {
    Probe,
    Announcement,
    /// A probe that carries our claim. It finds another holder without touching clients' caches.
    Query,
    Yielded,
    /// A probe for the allocator.
    Check,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// Clients are losing traffic.
    Failover,
    NewProbe,
    /// A new address replies to clients' own requests even before this.
    NewAnnouncement,
    Repeat,
}

/// Which frames of one address are in the pacer, so that none is queued twice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Queued(u16);

#[derive(Debug)]
pub struct Pacer {
    per_frame: Duration,
    /// When the frames sent so far will have used up their share of the rate.
    busy_until: Moment,
    /// In the order of [`Priority::HIGHEST_FIRST`].
    queues: [VecDeque<(IpAddr, PendingFrame)>; 4],
    last_batch: Option<Moment>,
    last_backlog: Moment,
}

impl Priority {
    const HIGHEST_FIRST: [Priority; 4] =
        [Priority::Failover, Priority::NewProbe, Priority::NewAnnouncement, Priority::Repeat];

    fn queue(self) -> usize {
        Priority::HIGHEST_FIRST.iter().take_while(|higher| **higher != self).count()
    }
}

impl Queued {
    /// Returns false if it was queued already. A frame for a failover may overtake one of its kind that can wait.
    pub fn insert(&mut self, frame: PendingFrame, priority: Priority) -> bool {
        let before = self.0;
        self.0 |= Queued::bit(frame, priority);
        self.0 != before
    }

    pub fn remove(&mut self, frame: PendingFrame, priority: Priority) {
        self.0 &= !Queued::bit(frame, priority);
    }

    fn bit(frame: PendingFrame, priority: Priority) -> u16 {
        1 << (frame as u16 * 2 + u16::from(priority == Priority::Failover))
    }
}

impl Pacer {
    pub fn new(frames_per_second: u32) -> Self {
        let per_frame = Duration::from_secs(1) / frames_per_second.max(1);
        let (busy_until, queues, last_batch, last_backlog) = Default::default();
        Pacer { per_frame, busy_until, queues, last_batch, last_backlog }
    }

    pub fn push(&mut self, address: IpAddr, frame: PendingFrame, priority: Priority) {
        self.queues[priority.queue()].push_back((address, frame));
    }

    /// The next frame that may leave now. Call `charge` if it is sent.
    pub fn pop(&mut self, now: Moment) -> Option<(IpAddr, PendingFrame, Priority)> {
        if self.has_backlog() {
            self.last_backlog = now;
        }
        if self.due(now)? > now {
            return None;
        }
        self.queues.iter_mut().zip(Priority::HIGHEST_FIRST).find_map(|(queue, priority)| {
            let (address, frame) = queue.pop_front()?;
            if queue.is_empty() {
                queue.shrink_to(BACKLOG);
            }
            if priority != Priority::Failover {
                self.last_batch = Some(now);
            }
            Some((address, frame, priority))
        })
    }

    pub fn charge(&mut self, frames: u32, now: Moment) {
        self.busy_until = self.busy_until.max(now) + self.per_frame * frames;
    }

    pub fn has_backlog(&self) -> bool {
        self.waiting(Priority::Failover).len() + self.waiting(Priority::NewProbe).len() > BACKLOG
    }

    pub fn last_backlog(&self) -> Moment {
        self.last_backlog
    }

    pub fn has_queries_waiting(&self) -> bool {
        self.waiting(Priority::NewAnnouncement).back().is_some_and(|(_, frame)| *frame == PendingFrame::Query)
    }

    pub fn due(&self, now: Moment) -> Option<Moment> {
        let has_frames = self.queues.iter().any(|queue| !queue.is_empty());
        let can_wait = self.waiting(Priority::Failover).is_empty();
        let next_batch = self.last_batch.filter(|last| can_wait && *last != now).map_or(now, |last| last + PACER_BATCH);
        has_frames.then(|| next_batch.max(now + self.busy_until.since(now + PACER_BURST)))
    }

    fn waiting(&self, priority: Priority) -> &VecDeque<(IpAddr, PendingFrame)> {
        &self.queues[priority.queue()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_leave_in_batches_unless_clients_wait_for_them() {
        let (mut pacer, address) = (Pacer::new(5_000), IpAddr::from([198, 51, 100, 7]));
        let mut sent = Vec::new();
        for millisecond in 0..=8 {
            let now = Moment::START + Duration::from_millis(millisecond);
            pacer.push(
                address,
                PendingFrame::Probe,
                if millisecond == 3 { Priority::Failover } else { Priority::NewProbe },
            );
            sent.push(std::iter::from_fn(|| pacer.pop(now)).count());
        }
        assert_eq!(sent, [1, 0, 0, 1, 0, 0, 0, 0, 7]);
    }
}
