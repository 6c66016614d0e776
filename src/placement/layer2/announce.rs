//! When a held address is announced, and how it is defended.
//!
//! An announcement is a gratuitous ARP (RFC 5227, 2.3) or an unsolicited neighbour advertisement (RFC 4861, 7.2.6).
//! Those ask for two that are 2 s apart, and at most three that are 1 s apart. We send four within 2 s, the first
//! two close together, because a client that misses one sends to a dead node until the next.

use crate::{
    model::mac::Mac,
    placement::{
        time::Moment,
        timers::{ANNOUNCEMENT_GAPS, CONFLICT_MEMORY, DEFEND_INTERVAL},
    },
};

/// The announcement schedule of one bound address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announcer {
    Idle,
    /// Looks for another holder, and then sends the last two announcements.
    Query {
        at: Moment,
    },
    Announce {
        at: Moment,
        sent: u8,
    },
    /// One more probe for a provisional address.
    Confirm {
        at: Moment,
    },
    /// That probe has not left yet.
    InPacer,
    /// The wait for a reply to it.
    Listen {
        at: Moment,
    },
    /// One announcement, in answer to a foreign host's claim.
    Defend {
        at: Moment,
    },
}

/// What is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Announcement {
    Query,
    First,
    Repeat,
    /// No frame: the wait for a reply is over.
    Nothing,
}

/// We keep an address that a foreign host claims, as in RFC 5227, 2.4 (c). That allows a defence every 10 s and drops
/// the others; we allow one every 2 s, and delay the others, so that we always announce last.
#[derive(Clone, Copy, Debug, Default)]
pub struct Defence {
    /// The first foreign host to claim it, so that a flood from many MACs is one conflict, and the latest claim's time.
    claim: Option<(Mac, Moment)>,
    next_allowed: Moment,
}

impl Announcer {
    pub fn starting(at: Moment) -> Self {
        Announcer::Announce { at, sent: 0 }
    }

    pub fn due(self) -> Moment {
        match self {
            Announcer::Idle | Announcer::InPacer => Moment::NEVER,
            Announcer::Query { at }
            | Announcer::Confirm { at }
            | Announcer::Listen { at }
            | Announcer::Announce { at, .. }
            | Announcer::Defend { at } => at,
        }
    }

    /// Exactly one more announcement is to come, which will serve as a defence too.
    pub fn has_one_left(self) -> bool {
        match self {
            Announcer::Defend { .. } => true,
            Announcer::Announce { sent, .. } => usize::from(sent) == ANNOUNCEMENT_GAPS.len(),
            _ => false,
        }
    }

    /// On a link where we cannot send, nothing is repeated.
    pub fn poll(&mut self, can_send: bool, now: Moment) -> Option<Announcement> {
        let (announcement, sent) = match *self {
            _ if now < self.due() => return None,
            Announcer::Idle | Announcer::InPacer => return None,
            Announcer::Query { .. } => (Announcement::Query, Some(2)),
            Announcer::Announce { sent: 0, .. } => (Announcement::First, Some(1)),
            Announcer::Announce { sent, .. } => (Announcement::Repeat, Some(sent + 1)),
            Announcer::Defend { .. } => (Announcement::Repeat, None),
            Announcer::Confirm { .. } => {
                *self = Announcer::InPacer;
                return Some(Announcement::Query);
            }
            Announcer::Listen { .. } => (Announcement::Nothing, None),
        };
        let next =
            |sent: u8| Some(Announcer::Announce { at: now + *ANNOUNCEMENT_GAPS.get(usize::from(sent) - 1)?, sent });
        *self = sent.filter(|_| can_send).and_then(next).unwrap_or(Announcer::Idle);
        Some(announcement)
    }
}

impl Defence {
    /// Returns whether the conflict is new.
    pub fn claim_heard(&mut self, from: Mac, now: Moment) -> bool {
        let first = self.claim.map(|(first, _)| first);
        self.claim = Some((first.unwrap_or(from), now));
        first.is_none()
    }

    /// Books the next defence.
    pub fn schedule(&mut self, now: Moment) -> Announcer {
        let at = self.next_allowed.max(now);
        self.next_allowed = at + DEFEND_INTERVAL;
        Announcer::Defend { at }
    }

    /// The foreign host that has lately claimed the address, and when it will be forgotten.
    pub fn poll(&mut self, now: Moment) -> Option<(Mac, Moment)> {
        self.claim = self.claim.filter(|(_, at)| now < *at + CONFLICT_MEMORY);
        self.claim.map(|(mac, at)| (mac, at + CONFLICT_MEMORY))
    }
}

#[cfg(test)]
mod tests {
    use super::{Announcement::*, *};
    use crate::placement::fixtures::{OWN_MAC, PEER_MAC};

    fn all_of(mut announcer: Announcer) -> Vec<(u128, Announcement)> {
        let next = || {
            let now = announcer.due();
            Some((now.since(Moment::START).as_millis(), announcer.poll(true, now)?))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn an_address_is_announced_four_times_and_a_query_stands_for_the_first_two() {
        assert_eq!(
            all_of(Announcer::starting(Moment::START)),
            [(0, First), (100, Repeat), (500, Repeat), (2_000, Repeat)]
        );
        assert_eq!(all_of(Announcer::Query { at: Moment::START }), [(0, Query), (400, Repeat), (1_900, Repeat)]);
    }

    #[test]
    fn defences_are_spaced_out_and_many_macs_are_one_conflict() {
        let (mut defence, now) = (Defence::default(), Moment::START);
        assert_eq!([PEER_MAC, OWN_MAC].map(|mac| defence.claim_heard(mac, now)), [true, false]);
        assert_eq!([(); 2].map(|()| all_of(defence.schedule(now))), [[(0, Repeat)], [(2_000, Repeat)]]);
        assert_eq!(defence.poll(now), Some((PEER_MAC, now + CONFLICT_MEMORY)));
        assert_eq!(defence.poll(now + CONFLICT_MEMORY), None);
    }
}
