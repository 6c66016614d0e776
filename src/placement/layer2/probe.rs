//! Duplicate address detection: asks the link whether an address is free, before it is bound.
//!
//! A probe is an ARP request from 0.0.0.0 (RFC 5227, 2.1.1) or a neighbour solicitation (RFC 4862, 5.4.2). We depart
//! from both in two ways. The requests are milliseconds apart, with no random delay before them, because clients
//! are waiting. And a solicitation comes from our link-local address instead of `::`, because the reply to `::`
//! would go to all hosts and change their caches.
//!
//! So a slow host may reply only after the address is bound. A first binding therefore stays provisional for as long as
//! RFC 5227 would have probed, and once a slow host is known, probes wait for it.

use std::time::Duration;

use crate::{
    model::{mac::Mac, network::LinkIndex},
    placement::{
        time::Moment,
        timers::{PROBE_STALL, SHORTEST_PROBE_GAP, SLOW_REPLY, Timers},
    },
};

const CAREFUL_REQUESTS: u8 = 10;
const FENCE_REQUESTS: u8 = 7;
/// A reply that arrives before this many requests have left may have been on its way when the link was cut.
const REQUESTS_BEFORE_PROOF: u8 = 3;

/// A run of requests for an address, none of which may get a reply.
#[derive(Debug)]
pub struct Probe {
    pub link: LinkIndex,
    pub kind: ProbeKind,
    /// Since when the address has needed a holder.
    pub needed_since: Moment,
    /// Someone else replied to us between `proof_counts_from` and the last request, so frames do pass.
    pub link_is_proven: bool,
    pub proof_counts_from: Option<Moment>,
    sent: u8,
    step: Step,
    /// The first kernel to reply. Its agent, if it has one, gets until the end of this step to add its claim.
    replier: Option<Mac>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeKind {
    /// The holder is dead, and clients are waiting.
    Takeover,
    /// No one is thought to have the address.
    Fresh,
    /// Someone may have it, so lost frames must not be mistaken for silence.
    Careful,
    /// Like `Careful`, for an address whose owner has been slow to reply.
    Patient,
    /// The holder has no agent and must let go. The requests tell its kernel to stop replying, and show that it has.
    Fence,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    InPacer,
    WaitingUntil(Moment),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing is to be done before then.
    Waiting(Moment),
    SendRequest,
    Answered(Mac),
    Silent,
}

impl ProbeKind {
    /// With a backlog each address gets fewer requests, so that the last one is not left waiting.
    pub fn requests(self, has_backlog: bool) -> u8 {
        match (self, has_backlog) {
            (ProbeKind::Takeover, true) => 1,
            (ProbeKind::Takeover, false) | (ProbeKind::Fresh, true) => 2,
            (ProbeKind::Fresh, false) => 4,
            (ProbeKind::Careful | ProbeKind::Patient | ProbeKind::Fence, _) => CAREFUL_REQUESTS,
        }
    }

    /// The wait after the request with this number.
    fn gap(self, sent: u8, timers: Timers) -> Duration {
        match self {
            ProbeKind::Patient if sent >= CAREFUL_REQUESTS => SLOW_REPLY,
            ProbeKind::Takeover => timers.retry,
            ProbeKind::Fresh => timers.retry.max(SHORTEST_PROBE_GAP),
            ProbeKind::Careful | ProbeKind::Patient | ProbeKind::Fence => timers.retry.max(SHORTEST_PROBE_GAP) * 2,
        }
    }
}

impl Probe {
    pub fn new(link: LinkIndex, kind: ProbeKind, needed_since: Moment, now: Moment) -> Self {
        let step = Step::WaitingUntil(now);
        Probe { link, kind, needed_since, link_is_proven: false, proof_counts_from: None, sent: 0, step, replier: None }
    }

    pub fn progress(&self, requests: u8, now: Moment) -> Progress {
        match (self.step, self.replier) {
            (Step::InPacer, _) => Progress::Waiting(Moment::NEVER),
            (Step::WaitingUntil(due), _) if now < due => Progress::Waiting(due),
            (_, Some(mac)) => Progress::Answered(mac),
            _ if self.sent >= requests => Progress::Silent,
            _ => Progress::SendRequest,
        }
    }

    /// The last requests of a fence are ordinary ones, in case another host has the address too.
    pub fn sends_fence(&self) -> bool {
        self.kind == ProbeKind::Fence && self.sent < FENCE_REQUESTS
    }

    pub fn requests_sent(&self) -> u8 {
        self.sent
    }

    pub fn has_stalled(&self, now: Moment) -> bool {
        matches!(self.step, Step::WaitingUntil(due) if now >= due + PROBE_STALL)
    }

    pub fn is_in_pacer(&self) -> bool {
        matches!(self.step, Step::InPacer)
    }

    pub fn request_queued(&mut self) {
        self.step = Step::InPacer;
    }

    /// The wait for a reply starts when the request leaves, not when it was queued. Returns when it ends.
    pub fn request_sent(&mut self, timers: Timers, now: Moment) -> Moment {
        let due = now + self.kind.gap(self.sent + 1, timers);
        (self.sent, self.step) = (self.sent + 1, Step::WaitingUntil(due));
        if self.sent == REQUESTS_BEFORE_PROOF {
            self.proof_counts_from = Some(now);
        }
        due
    }

    pub fn reply_heard(&mut self, from: Mac) {
        self.replier.get_or_insert(from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::fixtures::{LINK, PEER_MAC};

    #[test]
    fn each_request_gets_its_whole_wait_and_a_reply_ends_the_run_only_after_it() {
        let (timers, late) = (Timers::new(Duration::from_millis(300)), Moment::START + Duration::from_secs(5));
        let mut probe = Probe::new(LINK, ProbeKind::Takeover, Moment::START, Moment::START);
        assert_eq!(probe.progress(2, Moment::START), Progress::SendRequest);
        probe.request_queued();
        assert_eq!((probe.progress(2, late), probe.has_stalled(late)), (Progress::Waiting(Moment::NEVER), false));

        let due = probe.request_sent(timers, late);
        assert_eq!([1, 2].map(|requests| probe.progress(requests, due)), [Progress::Silent, Progress::SendRequest]);
        probe.reply_heard(PEER_MAC);
        assert_eq!(
            [late, due].map(|now| probe.progress(1, now)),
            [Progress::Waiting(due), Progress::Answered(PEER_MAC)]
        );
        assert!(probe.has_stalled(due + PROBE_STALL));
    }
}
