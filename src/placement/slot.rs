//! All that placement knows about one address.

use std::sync::Arc;

use super::{liveness::WatchKey, peers::PeerId, time::Moment};
use crate::model::{
    Name,
    mac::Mac,
    network::LinkIndex,
    report::Status,
    rules::Rules,
    state::{Cause, State},
};

#[derive(Debug)]
pub struct Slot {
    pub wish: Wish,
    pub phase: Phase,
    /// The highest term that anyone was seen to hold it under.
    pub term: u32,
    pub status: Option<Arc<Status>>,
    /// Whether `status` goes into our report.
    pub published: bool,
    /// When `status` began, by the wall clock.
    pub since: u32,
    pub wake: Moment,
    /// The errands that wait in the pacer.
    pub queued: u16,
    /// It waits to be looked at again.
    pub dirty: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wish {
    /// It was on the link at start, and no list has said yet whether it is wanted.
    Adopted {
        link: LinkIndex,
        expires: bool,
    },
    Claimed(Arc<Rules>),
    Refused(State),
}

#[derive(Debug)]
pub enum Phase {
    Away(Away),
    Holding(Hold),
}

/// This node does not hold the address.
#[derive(Debug)]
pub struct Away {
    pub known: Known,
    /// When we learned `known`, or last checked it.
    pub known_at: Moment,
    /// How often in a row a check has found the same.
    pub checks: u8,
    pub standing_by: Option<WatchKey>,
    pub probe: Option<Box<Probe>>,
}

/// Who has the address, as far as we know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Known {
    Nobody(Cause),
    Peer {
        id: PeerId,
        term: u32,
    },
    /// The peer had it, but its addresses have expired.
    Lapsed(PeerId),
    /// We had it under this term, and the kernel lost it.
    Ourselves {
        term: u32,
        cause: Cause,
    },
    Stranger(Mac),
}

/// A run of questions for an address, which all must go unanswered.
#[derive(Debug)]
pub struct Probe {
    pub link: LinkIndex,
    pub kind: ProbeKind,
    pub sent: u8,
    /// Unset while the next question waits in the pacer.
    pub due: Option<Moment>,
    /// The first kernel to answer. Its agent, if it has one, gets a moment to speak too.
    pub answered: Option<Mac>,
    pub needed_since: Moment,
    /// When the first question left.
    pub began: Moment,
    /// Someone else answered us between the first question and the last.
    pub witnessed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// Its holder is dead, and clients are waiting.
    Takeover,
    Fresh,
    /// Someone is thought to have it, so lost frames must not be mistaken for silence.
    Careful,
}

#[derive(Debug)]
pub struct Hold {
    pub link: LinkIndex,
    pub term: u32,
    pub cause: Cause,
    pub expires: bool,
    pub every_node: bool,
    /// Taken on a silence that may have been our own deafness, so a stranger that answers was there first.
    pub unproven: bool,
    /// The link has been asked once more about an unproven address.
    pub asked_again: bool,
    pub binding: Binding,
    /// The next of the frames that tell the link about it, and when.
    pub script: Script,
    pub script_at: Moment,
    pub rare: Option<Box<Rare>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// Needed since `script_at`.
    Requested,
    /// The kernel lost it; to everyone else we still hold it.
    Restoring,
    Bound,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Script {
    Claim,
    /// This many announcements are still to go.
    Announce(u8),
    Done,
}

/// What few held addresses have.
#[derive(Debug, Default)]
pub struct Rare {
    pub offer: Option<Offer>,
    pub error: Option<Name>,
    /// A stranger that claims it too, and when it last did.
    pub stranger: Option<(Mac, Moment)>,
    pub next_defence: Moment,
    /// How often a peer's kernel has answered for it with no word from that peer's agent.
    pub silent_rival: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub to: PeerId,
    pub cause: Cause,
    pub began: Moment,
    pub tries: u32,
    pub retry_at: Moment,
}

impl Slot {
    pub fn new(wish: Wish, phase: Phase) -> Self {
        Slot {
            wish,
            phase,
            term: 0,
            status: None,
            published: false,
            since: 0,
            wake: Moment::NEVER,
            queued: 0,
            dirty: false,
        }
    }

    pub fn hold(&self) -> Option<&Hold> {
        match &self.phase {
            Phase::Holding(hold) => Some(hold),
            Phase::Away(_) => None,
        }
    }

    /// The term under which this node holds the address, or zero.
    pub fn own_term(&self) -> u32 {
        match &self.phase {
            Phase::Holding(Hold { term, .. }) | Phase::Away(Away { known: Known::Ourselves { term, .. }, .. }) => *term,
            Phase::Away(_) => 0,
        }
    }

    pub fn rules(&self) -> Option<&Rules> {
        match &self.wish {
            Wish::Claimed(rules) => Some(rules),
            _ => None,
        }
    }

    pub fn away(&self) -> Option<&Away> {
        match &self.phase {
            Phase::Away(away) => Some(away),
            Phase::Holding(_) => None,
        }
    }
}

impl Away {
    pub fn new(known: Known, now: Moment) -> Self {
        Away { known, known_at: now, checks: 0, standing_by: None, probe: None }
    }

    pub fn learn(&mut self, known: Known, now: Moment) {
        self.checks = if known == self.known { self.checks.saturating_add(1) } else { 0 };
        (self.known, self.known_at, self.probe) = (known, now, None);
    }
}

impl Probe {
    pub fn new(link: LinkIndex, kind: ProbeKind, needed_since: Moment) -> Self {
        Probe { link, kind, sent: 0, due: None, answered: None, needed_since, began: Moment::NEVER, witnessed: false }
    }
}

impl Known {
    pub fn is_peer(self, peer: PeerId) -> bool {
        matches!(self, Known::Peer { id, .. } if id == peer)
    }

    /// The peer that has the address, or had it last.
    pub fn peer(self) -> Option<PeerId> {
        match self {
            Known::Peer { id, .. } | Known::Lapsed(id) => Some(id),
            _ => None,
        }
    }
}

impl Hold {
    pub fn new(link: LinkIndex, term: u32, cause: Cause, binding: Binding, needed_since: Moment) -> Self {
        let script = Script::Done;
        Hold {
            link,
            term,
            cause,
            expires: false,
            every_node: false,
            unproven: false,
            asked_again: false,
            binding,
            script,
            script_at: needed_since,
            rare: None,
        }
    }

    pub fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    pub fn offer(&self) -> Option<Offer> {
        self.rare.as_ref()?.offer
    }

    /// Waits for the kernel again, and says nothing meanwhile.
    pub fn rebind(&mut self, now: Moment) {
        if self.binding == Binding::Bound {
            (self.binding, self.script, self.script_at) = (Binding::Restoring, Script::Done, now);
        }
    }

    /// Starts telling the link, unless the address is not yet there to tell about.
    pub fn play(&mut self, script: Script, at: Moment) {
        if self.binding == Binding::Bound {
            (self.script, self.script_at) = (script, at);
        }
    }
}
