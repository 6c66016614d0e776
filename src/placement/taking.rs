//! When this node takes an address that it does not hold.

use std::{net::IpAddr, time::Duration};

use super::{
    Action, Placement,
    peers::PeerId,
    ranking::{Own, Ranking, STANDBYS},
    review::Outcome,
    slot::{Away, Binding, Hold, Known, Phase, ProbeKind, Slot},
    time::Moment,
};
use crate::model::{
    limits::ADDRESSES_PER_NODE,
    mac::Mac,
    network::LinkIndex,
    report::Status,
    rules::{Locality, Rules},
    state::{Cause, State},
};

/// The node of rank k gives those before it k times this long to take an orphan.
const BACKSTOP: Duration = Duration::from_secs(1);
/// Between probes for an address that a stranger has.
const STRANGER_CHECK: Duration = Duration::from_millis(1_500);
/// A holder known from the wire alone is checked after this, and then ever more rarely.
const HEARSAY_CHECK: Duration = Duration::from_secs(2);

/// What an address that we do not hold needs from us.
enum Plan {
    Wait,
    Probe { at: Moment, kind: ProbeKind, needed_since: Moment },
    TakeOffer(Cause),
}

impl Placement {
    pub(super) fn review_away(&mut self, address: IpAddr, slot: &mut Slot, rules: &Rules, every_node: bool) -> Outcome {
        let Phase::Away(away) = &mut slot.phase else { return Outcome::of(Status::of(State::Pending)) };
        self.refresh_knowledge(address, away);
        let ranking = self.rank(address, rules, away.known.peer().filter(|_| !every_node), every_node);
        let own = match self.can_take(address, &ranking, rules, away.known) {
            Ok(own) => own,
            Err(outcome) => {
                self.step_aside(address, slot);
                return outcome;
            }
        };
        if every_node {
            if self.outclassed(address, &ranking, own, false) {
                return Outcome::of(Status::of(own.restriction.unwrap_or(State::Standby)));
            }
            let (cause, needed_since) = (Cause::New, away.known_at);
            return self.take(address, slot, own.link, cause, needed_since, None);
        }

        let rank = ranking.rank(own);
        let watched = matches!(away.known, Known::Peer { .. }) && rank < STANDBYS;
        let key = away.known.peer().map(|id| (own.link, id)).filter(|key| watched && self.liveness.watches(*key));
        self.stand_by(&mut away.standing_by, key);
        let expires =
            Some(self.has_successor(&ranking, own.link) || (away.known.peer().is_some() && !ranking.holder_is_dead));
        // Each node checks on a stranger at its own pace, so a fitter one must be given time to see it gone too.
        let fitter_exists = ranking.others.iter().any(|other| other.place.merit < own.place.merit);
        if fitter_exists && self.stranger_has_left(away) {
            away.learn(Known::Nobody(Cause::New), self.now + STRANGER_CHECK);
        }
        match self.plan(address, away, &ranking, own, rank) {
            Plan::Wait => {
                away.probe = None;
                self.waiting(away)
            }
            Plan::TakeOffer(cause) => self.take(address, slot, own.link, cause, self.now, expires),
            Plan::Probe { at, kind, needed_since } => {
                self.probe_then_take(address, slot, own.link, (at, kind, needed_since), expires)
            }
        }
    }

    /// Before the first list, an address that we had is restored if it is lost, and nothing more.
    pub(super) fn review_adopted(
        &mut self,
        address: IpAddr,
        slot: &mut Slot,
        link: LinkIndex,
        expires: bool,
    ) -> Outcome {
        let found = self.network.link(link);
        let every_node = self.is_every_node(found);
        if !found.is_some_and(|link| link.carrier || every_node) {
            self.step_aside(address, slot);
            return Outcome::of(Status::of(State::NoCarrier));
        }
        match &mut slot.phase {
            Phase::Holding(hold) => {
                hold.every_node = every_node;
                self.tend(address, hold, &mut slot.queued)
            }
            Phase::Away(Away { known: Known::Nobody(_) | Known::Ourselves { .. }, known_at, .. })
                if self.network.owner_of(address).is_none() =>
            {
                let plan = (*known_at, ProbeKind::Fresh, *known_at);
                self.probe_then_take(address, slot, link, plan, (!every_node).then_some(expires))
            }
            Phase::Away(away) => self.waiting(away),
        }
    }

    /// Neither holds the address nor stands by for it.
    pub(super) fn step_aside(&mut self, address: IpAddr, slot: &mut Slot) {
        self.release(address, slot);
        if let Phase::Away(away) = &mut slot.phase {
            away.probe = None;
            self.stand_by(&mut away.standing_by, None);
            if matches!(away.known, Known::Ourselves { .. }) {
                away.learn(self.known_from_reports(address, Cause::New), self.now);
            }
        }
    }

    pub(super) fn known_from_reports(&self, address: IpAddr, otherwise: Cause) -> Known {
        self.peers
            .best_claim(address)
            .map_or(Known::Nobody(otherwise), |(id, claim)| Known::Peer { id, term: claim.term })
    }

    fn can_take(&self, address: IpAddr, ranking: &Ranking, rules: &Rules, known: Known) -> Result<Own, Outcome> {
        if let Some(owner) = self.network.owner_of(address) {
            let detail = owner.mac.map_or_else(|| owner.name.clone(), |mac| mac.to_string().into());
            return Err(Outcome::of(Status {
                interface: Some(owner.name.clone()),
                detail: Some(detail),
                ..Status::of(State::InUse)
            }));
        }
        let others_can = !ranking.others.is_empty() || (matches!(known, Known::Peer { .. }) && !ranking.holder_is_dead);
        match ranking.own {
            Err(reason) if others_can => Err(Outcome { published: false, ..Outcome::of(Status::of(reason)) }),
            // Nodes that start with us may turn out to suit it.
            Err(_) if self.now < self.settled_at => Err(Outcome::of(Status::of(State::Pending)).until(self.settled_at)),
            Err(State::NoLocalEndpoint) => Err(Outcome::of(Status::of(State::NoLocalEndpoint))),
            Err(reason) => {
                Err(Outcome::of(Status { detail: Some(reason.name().into()), ..Status::of(State::NoEligibleNode) }))
            }
            Ok(_) if rules.locality == Locality::Unknown && !matches!(known, Known::Ourselves { .. }) => {
                Err(Outcome::of(Status::of(State::Pending)))
            }
            Ok(_) if self.held >= ADDRESSES_PER_NODE => Err(Outcome::of(Status::of(State::TooMany))),
            Ok(own) => Ok(own),
        }
    }

    /// Accounts for peers that have left, and for strangers that turn out to be peers.
    fn refresh_knowledge(&self, address: IpAddr, away: &mut Away) {
        if away.known.peer().is_some_and(|id| self.peers.get(id).is_none()) {
            away.learn(self.known_from_reports(address, Cause::NodeLost), self.now);
        } else if let Known::Stranger(mac) = away.known
            && let Some(known) = self.claiming_peer(address, mac)
        {
            away.learn(known, self.now);
        }
    }

    pub(super) fn claiming_peer(&self, address: IpAddr, mac: Mac) -> Option<Known> {
        let id = self.peers.with_mac(mac)?;
        Some(Known::Peer { id, term: self.peers.get(id)?.claim(address)?.term })
    }

    fn plan(&self, address: IpAddr, away: &Away, ranking: &Ranking, own: Own, rank: usize) -> Plan {
        let rank = u32::try_from(rank).unwrap_or(u32::MAX - 1);
        let check = |period: Duration| Plan::Probe {
            at: away.known_at + period.saturating_mul(rank + 1),
            kind: ProbeKind::Careful,
            needed_since: self.now,
        };
        let orphan = |since: Moment, kind| match rank {
            0 => Plan::Probe { at: since, kind, needed_since: since },
            // While we have a backlog, so have those before us.
            _ => Plan::Probe {
                at: since.max(self.pacer.last_backlog) + BACKSTOP * rank,
                kind: ProbeKind::Careful,
                needed_since: since,
            },
        };
        match away.known {
            Known::Peer { id, .. } if ranking.holder_is_dead => {
                let died = self.liveness.dead_since((own.link, id)).unwrap_or_default();
                orphan(died.max(away.known_at), ProbeKind::Takeover)
            }
            Known::Peer { id, term } => match self.peers.get(id).and_then(|peer| peer.report.holding(address)) {
                Some(entry) if entry.term >= term => {
                    self.offer_to_us(id, address, own).map_or(Plan::Wait, Plan::TakeOffer)
                }
                _ if self.wire_on(own.link).is_none() => Plan::Wait,
                _ => check(HEARSAY_CHECK * (1 << away.checks.min(4))),
            },
            Known::Stranger(_) => check(STRANGER_CHECK),
            Known::Ourselves { .. } => {
                Plan::Probe { at: away.known_at, kind: ProbeKind::Fresh, needed_since: away.known_at }
            }
            Known::Lapsed(_) | Known::Nobody(_) => {
                orphan(away.known_at.max(self.settled_at.min(self.now)), ProbeKind::Fresh)
            }
        }
    }

    fn offer_to_us(&self, holder: PeerId, address: IpAddr, own: Own) -> Option<Cause> {
        let status = self.peers.get(holder)?.report.holding(address)?.status;
        let is_ours = status.state == State::Offered && status.detail.as_ref() == Some(&self.config.node);
        // After a reboot, the holder may still go by what we reported before it.
        let can_wait = own.restriction.is_some() && matches!(status.cause, Some(Cause::Preferred | Cause::Rebalanced));
        (is_ours && !can_wait).then(|| status.cause.unwrap_or(Cause::Drained))
    }

    pub(super) fn waiting(&self, away: &Away) -> Outcome {
        Outcome::of(match away.known {
            // A busy peer's kernel answers well before its agent speaks, so it gets until the next check.
            Known::Stranger(mac) if away.checks == 0 && self.peers.with_mac(mac).is_some() => {
                Status::of(State::Pending)
            }
            Known::Stranger(mac) => Status { detail: Some(mac.to_string().into()), ..Status::of(State::InUse) },
            Known::Peer { .. } => Status::of(State::Standby),
            // A repair takes milliseconds; saying so would only invite a peer to race us for it.
            Known::Ourselves { cause, .. } => {
                let link = away.probe.as_ref().and_then(|probe| self.network.link(probe.link));
                Status { interface: link.map(|link| link.name.clone()), cause: Some(cause), ..Status::of(State::Held) }
            }
            Known::Nobody(_) | Known::Lapsed(_) => Status::of(State::Pending),
        })
    }

    pub(super) fn take(
        &mut self,
        address: IpAddr,
        slot: &mut Slot,
        link: LinkIndex,
        cause: Cause,
        needed_since: Moment,
        expires: Option<bool>,
    ) -> Outcome {
        let mut hold = Hold::new(link, slot.term.saturating_add(1), cause, Binding::Requested, needed_since);
        if let Phase::Away(away) = &mut slot.phase {
            self.stand_by(&mut away.standing_by, None);
            match away.known {
                Known::Ourselves { term, cause } => {
                    (hold.term, hold.cause, hold.binding) = (term, cause, Binding::Restoring);
                }
                Known::Nobody(_) => hold.unproven = self.liveness.is_cut_off(link),
                Known::Stranger(_) => hold.unproven = true,
                Known::Peer { .. } | Known::Lapsed(_) => {}
            }
        }
        (hold.expires, hold.every_node) = (expires == Some(true), expires.is_none());
        slot.term = slot.term.max(hold.term);
        self.held += 1;
        self.actions.push_back(Action::Bind { address, link, expires: hold.expires });
        let outcome = self.tend(address, &mut hold, &mut slot.queued);
        slot.phase = Phase::Holding(hold);
        outcome
    }
}
