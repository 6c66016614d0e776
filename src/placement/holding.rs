//! Keeping an address, and handing it over.

use std::{net::IpAddr, time::Duration};

use super::{
    Action, Notice, Placement,
    eligibility::{Willingness, reason_to_move},
    pacer::{Errand, Urgency},
    ranking::{Candidate, Own, Ranking},
    review::Outcome,
    slot::{Away, Binding, Hold, Known, Offer, Phase, Script, Slot},
    time::Moment,
};
use crate::model::{
    Name,
    limits::ADDRESSES_PER_NODE,
    network::LinkIndex,
    report::Status,
    rules::{Locality, Rules},
    state::{Cause, State},
};

/// From the last announcement of an unproven address until the link is asked about it again.
const SECOND_LOOK: Duration = Duration::from_secs(1);
/// The pause before an announcement, by how many are still to go.
const ANNOUNCEMENT_GAPS: [Duration; 3] =
    [Duration::from_millis(1_500), Duration::from_millis(400), Duration::from_millis(100)];
pub const ANNOUNCE: Script = Script::Announce(ANNOUNCEMENT_GAPS.len() as u8 + 1);
/// A successor has this long before the next is tried, and each later one longer.
const OFFER_PATIENCE: Duration = Duration::from_secs(2);
/// An address that this node no longer suits is dropped after this, taken or not.
const UNSUITED_GRACE: Duration = Duration::from_secs(5);
const STRANGER_MEMORY: Duration = Duration::from_secs(60);

impl Placement {
    /// Returns `None` if the address is to be released.
    pub(super) fn review_hold(
        &mut self,
        address: IpAddr,
        hold: &mut Hold,
        queued: &mut u16,
        rules: &Rules,
        ranking: &Ranking,
        every_node: bool,
    ) -> Option<Outcome> {
        let is_displaced = ranking
            .own
            .map_or_else(|state| matches!(state, State::NoInterface | State::OffSubnet), |own| own.link != hold.link);
        if is_displaced
            && self.now < self.links_settled_at
            && self.network.link(hold.link).is_some_and(|link| link.carrier)
        {
            return Some(self.tend(address, hold, queued).until(self.links_settled_at));
        }
        if matches!(ranking.own, Err(State::NoInterface | State::NoCarrier)) {
            return None;
        }
        hold.every_node = every_node;
        let link = ranking.own.map_or(hold.link, |own| own.link);
        let expires = !every_node && self.has_successor(ranking, link);
        if link != hold.link {
            (hold.link, hold.expires) = (link, expires);
            hold.rebind(self.now);
            self.actions.push_back(Action::Bind { address, link, expires });
        } else if expires != hold.expires {
            hold.expires = expires;
            self.actions.push_back(Action::Adjust { address, link, expires });
        }

        let mut wake = Moment::NEVER;
        let is_informed = rules.locality != Locality::Unknown;
        if is_informed && every_node {
            ranking.own.ok().filter(|own| !self.outclassed(address, ranking, *own, true))?;
        } else if is_informed {
            wake = self.offer(address, hold, ranking);
            if ranking.own.is_err() {
                let drop_at = hold.offer()?.began + UNSUITED_GRACE;
                wake = wake.min(Some(drop_at).filter(|at| self.now < *at)?);
            }
        }
        if let Ok(Own { restriction: Some(restriction), .. }) = ranking.own
            && hold.offer().is_none()
            && ranking.others.iter().all(|other| other.place.merit.willingness != Willingness::Takes)
            && self.last_resort.replace(restriction) != Some(restriction)
        {
            self.actions.push_back(Action::Notice(Notice::LastResort(restriction)));
        }
        Some(self.tend(address, hold, queued).until(wake))
    }

    /// Where every node may hold an address: whether this one should leave it to fitter ones.
    pub(super) fn outclassed(&self, address: IpAddr, ranking: &Ranking, own: Own, holds: bool) -> bool {
        let ours = own.place.merit;
        let shuns = ours.willingness > if holds { Willingness::Keeps } else { Willingness::Takes };
        // A holder withdraws only in favour of a node that really has it.
        let has_it = |id| self.peers.get(id).is_some_and(|peer| peer.report.holding(address).is_some());
        ranking.others.iter().filter(|other| !holds || has_it(other.peer)).map(|other| other.place.merit).any(
            |theirs| {
                theirs.endpoint < ours.endpoint
                    || (theirs.endpoint == ours.endpoint && shuns && theirs.willingness < ours.willingness)
            },
        )
    }

    /// An address expires without our agent only if another node could then take it.
    pub(super) fn has_successor(&self, ranking: &Ranking, link: LinkIndex) -> bool {
        !ranking.others.is_empty() || (ranking.unreachable > 0 && self.liveness.is_cut_off(link))
    }

    /// Says what is due about a held address, and gives its status.
    pub(super) fn tend(&mut self, address: IpAddr, hold: &mut Hold, queued: &mut u16) -> Outcome {
        let mut wake = self.follow_script(address, hold, queued);
        let mut status = Status {
            state: State::Held,
            interface: self.network.link(hold.link).map(|link| link.name.clone()),
            cause: Some(hold.cause),
            detail: None,
            every_node: hold.every_node,
        };
        if let Some(rare) = &mut hold.rare {
            rare.stranger = rare.stranger.filter(|(_, at)| self.now < *at + STRANGER_MEMORY);
            if let Some((mac, at)) = rare.stranger {
                status.detail = Some(mac.to_string().into());
                wake = wake.min(at + STRANGER_MEMORY);
            }
            if let Some((offer, successor)) = rare.offer.and_then(|offer| Some((offer, self.peers.get(offer.to)?))) {
                (status.state, status.cause, status.detail) =
                    (State::Offered, Some(offer.cause), Some(successor.name.clone()));
            }
        }
        let status = match hold.binding {
            Binding::Bound | Binding::Restoring => status,
            Binding::Requested => Status::of(State::Pending),
            Binding::Failed => {
                Status { state: State::BindFailed, cause: None, detail: hold.rare().error.clone(), ..status }
            }
        };
        Outcome::of(status).until(wake)
    }

    pub(super) fn release(&mut self, address: IpAddr, slot: &mut Slot) {
        if slot.hold().is_some() {
            self.actions.push_back(Action::Unbind(address));
            self.stop_holding(slot, self.known_from_reports(address, Cause::New));
        }
    }

    pub(super) fn bound(&mut self, address: IpAddr) {
        self.with_slot(address, |this, slot| {
            let Phase::Holding(hold) = &mut slot.phase else { return };
            let cause = match std::mem::replace(&mut hold.binding, Binding::Bound) {
                Binding::Bound => return,
                Binding::Restoring => Cause::Restored,
                Binding::Requested | Binding::Failed => hold.cause,
            };
            this.actions.push_back(Action::Acquired { address, cause, waited: this.now.since(hold.script_at) });
            hold.play(ANNOUNCE, this.now);
        });
    }

    pub(super) fn bind_failed(&mut self, address: IpAddr, error: Name) {
        self.with_slot(address, |this, slot| {
            if let Phase::Holding(hold) = &mut slot.phase {
                hold.rebind(this.now);
                (hold.binding, hold.rare().error) = (Binding::Failed, Some(error));
            }
        });
    }

    /// A peer may have taken it since it expired, so it is probed for like any other.
    pub(super) fn lost(&mut self, address: IpAddr) {
        self.with_slot(address, |this, slot| {
            // While a bind is under way, this is news of an earlier one.
            if let Some(&Hold { term, cause, binding: Binding::Bound, .. }) = slot.hold() {
                this.stop_holding(slot, Known::Ourselves { term, cause });
            }
        });
    }

    pub(super) fn expired(&mut self) {
        let expires = |slot: &Slot| slot.hold().is_some_and(|hold| hold.expires && hold.binding == Binding::Bound);
        let gone: Vec<IpAddr> =
            self.slots.iter().filter(|(_, slot)| expires(slot)).map(|(address, _)| address).collect();
        for address in gone {
            // The kernel may be a moment late, and the address must not be renewed with no holder.
            self.actions.push_back(Action::Unbind(address));
            self.lost(address);
        }
    }

    fn stop_holding(&mut self, slot: &mut Slot, known: Known) {
        if self.held == ADDRESSES_PER_NODE {
            self.sweep.start();
        }
        self.held -= 1;
        slot.phase = Phase::Away(Away::new(known, self.now));
    }

    fn follow_script(&mut self, address: IpAddr, hold: &mut Hold, queued: &mut u16) -> Moment {
        if hold.script != Script::Done && hold.script_at <= self.now {
            let (errand, urgency, left) = match hold.script {
                Script::Claim => (Errand::Claim, Urgency::NewAnnouncement, 2),
                ANNOUNCE if hold.cause == Cause::New && hold.rare.is_none() => {
                    (Errand::Announce, Urgency::NewAnnouncement, 3)
                }
                ANNOUNCE => (Errand::Announce, Urgency::Move, 3),
                Script::Announce(to_go) => (Errand::Announce, Urgency::Repeat, to_go.saturating_sub(1)),
                Script::Done => return Moment::NEVER,
            };
            if errand == Errand::Announce || !hold.every_node {
                self.enqueue(address, queued, errand, urgency);
            }
            (hold.script, hold.script_at) =
                match usize::from(left).checked_sub(1).and_then(|index| ANNOUNCEMENT_GAPS.get(index)) {
                    Some(gap) if self.wire_on(hold.link).is_some() => (Script::Announce(left), self.now + *gap),
                    _ => (Script::Done, self.now),
                };
            if let (Script::Done, Some(rare)) = (hold.script, &mut hold.rare) {
                rare.silent_rival = 0;
            }
            if hold.unproven && hold.script == Script::Done && !self.liveness.is_cut_off(hold.link) {
                // A brief cut can pass unnoticed, and a stranger answers a question but not an announcement.
                hold.unproven = !std::mem::replace(&mut hold.asked_again, true);
                if hold.unproven {
                    hold.play(Script::Claim, self.now + SECOND_LOOK);
                }
            }
        }
        if hold.script == Script::Done { Moment::NEVER } else { hold.script_at }
    }

    /// Makes, renews or withdraws the offer. Returns when the successor's time is up.
    fn offer(&mut self, address: IpAddr, hold: &mut Hold, ranking: &Ranking) -> Moment {
        let requested = self.moves.get(&address).and_then(|node| self.peers.id_of(node));
        let cause_for = |other: &Candidate| match ranking.own {
            Err(State::NoLocalEndpoint) => Some(Cause::Endpoints),
            Err(_) => Some(Cause::Drained),
            Ok(own) => reason_to_move(own.place.merit, other.place.merit, Some(other.peer) == requested),
        };
        let mut successors: Vec<(Candidate, Cause)> =
            ranking.others.iter().filter_map(|other| Some((*other, cause_for(other)?))).collect();
        successors.sort_unstable();
        let current = hold.offer();
        let tries = match current {
            _ if successors.is_empty() => {
                if current.is_some() {
                    hold.rare().offer = None;
                }
                return Moment::NEVER;
            }
            Some(offer) if successors.iter().any(|(other, _)| other.peer == offer.to) => {
                if self.now < offer.retry_at {
                    return offer.retry_at;
                }
                offer.tries + 1
            }
            _ => 0,
        };
        let (successor, cause) = successors[tries as usize % successors.len()];
        let retry_at = self.now + OFFER_PATIENCE * (tries + 1).min(15);
        hold.rare().offer = Some(Offer {
            to: successor.peer,
            cause,
            began: current.map_or(self.now, |offer| offer.began),
            tries,
            retry_at,
        });
        retry_at
    }
}
