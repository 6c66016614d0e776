//! Asks the link whether an address is free, before it is taken.

use std::{net::IpAddr, time::Duration};

use super::{
    Placement,
    pacer::{Errand, Urgency},
    review::Outcome,
    slot::{Away, Known, Phase, Probe, ProbeKind, Slot},
    time::Moment,
};
use crate::model::{
    mac::Mac,
    network::LinkIndex,
    report::Status,
    state::{Cause, State},
};

/// Silence is no evidence once we have stalled for this long since asking.
const STALL: Duration = Duration::from_secs(1);

impl Placement {
    /// `expires` is unset for an address that every node holds.
    pub(super) fn probe_then_take(
        &mut self,
        address: IpAddr,
        slot: &mut Slot,
        link: LinkIndex,
        (at, kind, needed_since): (Moment, ProbeKind, Moment),
        expires: Option<bool>,
    ) -> Outcome {
        let Phase::Away(away) = &mut slot.phase else { return Outcome::of(Status::of(State::Pending)) };
        let restoring = matches!(away.known, Known::Ourselves { .. });
        let earliest = if restoring { at } else { self.settled_at.max(self.liveness.may_take_at(link)) };
        let running = away
            .probe
            .as_ref()
            .is_some_and(|probe| probe.link == link && probe.due.is_none_or(|due| self.now < due + STALL));
        if self.now < earliest || (self.now < at && !running) {
            away.probe = None;
            return self.waiting(away).until(at.max(earliest));
        }
        if !running {
            away.probe = Some(Box::new(Probe { due: Some(self.now), ..Probe::new(link, kind, needed_since) }));
        }
        let silent_link = self.wire_on(link).is_none() || expires.is_none();
        let unheard = self.unheard_stranger(away);
        let Some(probe) = &mut away.probe else { return self.waiting(away) };
        match (probe.due, probe.answered.or(unheard)) {
            (None, _) => self.waiting(away),
            (Some(due), _) if self.now < due => self.waiting(away).until(due),
            (_, Some(mac)) => {
                self.answered_by(address, away, mac);
                self.waiting(away).until(self.now)
            }
            _ if silent_link || probe.sent >= self.probes_needed(probe.kind) => {
                let needed_since = probe.needed_since;
                let cause = match away.known {
                    Known::Nobody(cause) => cause,
                    Known::Peer { .. } => Cause::NodeLost,
                    Known::Lapsed(_) => Cause::AgentLost,
                    Known::Ourselves { .. } | Known::Stranger(_) => Cause::New,
                };
                self.take(address, slot, link, cause, needed_since, expires)
            }
            _ => {
                probe.due = None;
                if matches!(away.known, Known::Stranger(_))
                    && probe.sent >= self.probes_needed(probe.kind) / 3
                    && !self.liveness.witnessed_since(link, probe.began)
                    && let Some(link) = self.network.link(link)
                {
                    self.pacer.charge(self.liveness.call_for_witness(link, self.now), self.now);
                }
                let urgency = match (probe.kind, away.known) {
                    (ProbeKind::Careful, Known::Stranger(_)) => Urgency::Repeat,
                    (ProbeKind::Careful, Known::Peer { id, .. }) if self.liveness.dead_since((link, id)).is_none() => {
                        Urgency::Repeat
                    }
                    (_, Known::Nobody(Cause::New)) => Urgency::NewProbe,
                    _ => Urgency::Move,
                };
                self.enqueue(address, &mut slot.queued, Errand::Probe, urgency);
                self.waiting(away)
            }
        }
    }

    pub(super) fn probes_needed(&self, kind: ProbeKind) -> u8 {
        match (kind, self.pacer.has_backlog()) {
            (ProbeKind::Takeover, true) => 1,
            (ProbeKind::Takeover, false) | (ProbeKind::Fresh, true) => 2,
            (ProbeKind::Fresh, false) => 4,
            (ProbeKind::Careful, _) => 10,
        }
    }

    pub(super) fn stranger_has_left(&self, away: &Away) -> bool {
        let is_over = |probe: &Probe| {
            probe.sent >= self.probes_needed(probe.kind) && probe.due.is_some_and(|due| due <= self.now)
        };
        let was_silent = |probe: &Probe| probe.answered.is_none() && !self.liveness.is_cut_off(probe.link);
        matches!(away.known, Known::Stranger(_))
            && away.probe.as_deref().is_some_and(|probe| is_over(probe) && was_silent(probe))
            && self.unheard_stranger(away).is_none()
    }

    /// While no one else answers either, a stranger's silence does not mean that it has left.
    fn unheard_stranger(&self, away: &Away) -> Option<Mac> {
        let (Known::Stranger(mac), Some(probe)) = (away.known, &away.probe) else { return None };
        // On a link with no gateway there may be no one to ask.
        let has_gateway = self.network.link(probe.link).is_some_and(|link| !link.gateways.is_empty());
        let unwitnessed = has_gateway && !probe.witnessed && probe.sent >= self.probes_needed(probe.kind);
        ((unwitnessed || self.liveness.is_cut_off(probe.link)) && self.peers.with_mac(mac).is_none()).then_some(mac)
    }

    /// A kernel answered our probe, and no agent did.
    fn answered_by(&self, address: IpAddr, away: &mut Away, mac: Mac) {
        let known = match (self.claiming_peer(address, mac), away.known) {
            (_, same @ Known::Peer { id, .. }) if self.peers.with_mac(mac) == Some(id) => same,
            (Some(peer), _) => peer,
            // Two strangers may take turns at answering first; that is no news.
            (None, first @ Known::Stranger(_)) if away.checks % 32 != 31 => first,
            (None, _) => Known::Stranger(mac),
        };
        away.learn(known, self.now);
        if away.checks == 32 {
            away.checks = 1;
        }
    }
}
