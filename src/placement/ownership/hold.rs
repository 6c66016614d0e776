//! The holder's side: whether it keeps an address, and to whom it offers it.

use std::net::IpAddr;

use super::withdrawal::Withdrawal;
use crate::{
    model::{
        frame::Claim,
        network::LinkIndex,
        rules::{Locality, Rules},
        state::{Cause, State},
    },
    placement::{
        config::Holders,
        context::Context,
        eligibility::Willingness,
        layer2::Defence,
        membership::PeerId,
        ranking::{Candidate, OwnPlace, Ranking},
        time::Moment,
        timers::{HANDOVER_DEADLINE, OFFER_TIMEOUT, SAME_QUERY},
    },
};

/// An offer's timeout grows with each try, up to this many times [`OFFER_TIMEOUT`].
const LONGEST_OFFER: u32 = 15;

#[derive(Clone, Debug)]
pub struct Hold {
    pub link: LinkIndex,
    /// Grows each time the address changes hands. It is 0 for an adopted address whose term is not known yet.
    pub term: u32,
    pub cause: Cause,
    pub holders: Holders,
    /// The kernel removes the address unless the agent renews it.
    pub expires: bool,
    pub confirmation: Confirmation,
    /// It was taken while this node heard no one, so any earlier holder that is alive has the better claim.
    pub taken_while_cut_off: bool,
    /// Something has happened that clients may have noticed, so its announcements no longer count as a new address's.
    pub is_disturbed: bool,
    /// Boxed, because few of a node's addresses have any of them.
    pub offer: Option<Box<Offer>>,
    pub contention: Option<Box<Contention>>,
    pub withdrawal: Option<Box<Withdrawal>>,
}

/// An address that was not taken over from a peer is provisional at first: a foreign host that replies to one of our
/// probes, however late, was there before us. It stays so through a restore and a handover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirmation {
    Confirmed,
    Provisional,
    /// Still provisional, while we wait for a reply to one more probe.
    Querying,
}

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub to: PeerId,
    pub cause: Cause,
    first_made: Moment,
    tries: u32,
    times_out: Moment,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Contention {
    pub defence: Defence,
    /// How often peers' kernels have replied for the address with no claim from their agents.
    pub untagged_replies: u8,
    counts_again_at: Moment,
}

impl Contention {
    /// All kernels that have the address reply to one query, so replies that come together count once.
    pub fn count_untagged_reply(&mut self, now: Moment) -> u8 {
        if self.counts_again_at <= now {
            (self.untagged_replies, self.counts_again_at) = (self.untagged_replies.saturating_add(1), now + SAME_QUERY);
        }
        self.untagged_replies
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    KeepUntil(Moment),
    Release,
}

impl Hold {
    pub fn new(link: LinkIndex, term: u32, cause: Cause, holders: Holders, expires: bool) -> Self {
        let confirmation = Confirmation::Confirmed;
        Hold {
            link,
            term,
            cause,
            holders,
            expires,
            confirmation,
            taken_while_cut_off: false,
            is_disturbed: false,
            offer: None,
            contention: None,
            withdrawal: None,
        }
    }

    /// Unset for an address that every node holds.
    pub fn claim(&self, context: &Context) -> Option<Claim> {
        (self.holders == Holders::One)
            .then(|| Claim { term: self.claimed_term(), cut_off: context.detector.is_cut_off(self.link) })
    }

    /// The term that others are told. Every agent, also of extip 0.1, lets any earlier holder beat a term of 0.
    pub fn claimed_term(&self) -> u32 {
        if self.taken_while_cut_off { 0 } else { self.term }
    }

    pub fn is_provisional(&self) -> bool {
        self.confirmation != Confirmation::Confirmed
    }

    pub fn successor(&self) -> Option<PeerId> {
        self.offer.as_ref().map(|offer| offer.to)
    }

    pub fn contention(&mut self) -> &mut Contention {
        self.is_disturbed = true;
        self.contention.get_or_insert_default()
    }

    /// Also makes, renews or withdraws the offer.
    pub fn decide(&mut self, address: IpAddr, rules: &Rules, ranking: &Ranking, context: &Context) -> Decision {
        let withdrawal = self.withdrawal.take().map(|withdrawal| *withdrawal);
        self.offer.take_if(|_| self.holders == Holders::Every);
        match (self.holders, ranking.own) {
            _ if rules.locality == Locality::Unknown => Decision::KeepUntil(Moment::NEVER),
            (Holders::Every, Ok(own)) if !should_withdraw(address, own, rules, ranking, context) => {
                Decision::KeepUntil(Moment::NEVER)
            }
            (Holders::Every, own) if rules.bgp.is_some() => {
                let is_planned = |it| matches!(it, Willingness::HandsOver | Willingness::ShuttingDown);
                let still_serves = own.is_ok_and(|own| is_planned(own.place.fitness.willingness));
                let withdrawal = Withdrawal::after(withdrawal, still_serves, context.now);
                self.withdrawal.insert(Box::new(withdrawal)).decision(context.now)
            }
            (Holders::Every, _) => Decision::Release,
            // An earlier holder may be about to take it back, and would lose to a successor that read our offer late.
            (Holders::One, Ok(_)) if self.taken_while_cut_off => Decision::KeepUntil(Moment::NEVER),
            (Holders::One, own) => {
                self.update_offer(successors(address, ranking, context), context.now);
                match (self.offer.as_deref(), own) {
                    (None, Ok(_)) => Decision::KeepUntil(Moment::NEVER),
                    (Some(offer), Ok(_)) => Decision::KeepUntil(offer.times_out),
                    (Some(offer), Err(_)) if context.now < offer.first_made + HANDOVER_DEADLINE => {
                        Decision::KeepUntil(offer.times_out.min(offer.first_made + HANDOVER_DEADLINE))
                    }
                    (_, Err(_)) => Decision::Release,
                }
            }
        }
    }

    /// The restriction despite which this node serves, if no other node is willing.
    pub fn last_resort(&self, ranking: &Ranking) -> Option<State> {
        let none_takes = ranking.others.iter().all(|other| other.place.fitness.willingness != Willingness::Takes);
        ranking.own.ok()?.restriction.filter(|_| none_takes && self.offer.is_none())
    }

    fn update_offer(&mut self, successors: Vec<(Candidate, Cause)>, now: Moment) {
        let current = self.offer.take();
        let standing = current.as_deref().filter(|offer| successors.iter().any(|(other, _)| other.peer == offer.to));
        if standing.is_some_and(|offer| now < offer.times_out) {
            self.offer = current;
        } else if !successors.is_empty() {
            let tries = standing.map_or(0, |offer| offer.tries + 1);
            let (successor, cause) = successors[tries as usize % successors.len()];
            let first_made = current.map_or(now, |offer| offer.first_made);
            let times_out = now + OFFER_TIMEOUT * (tries + 1).min(LONGEST_OFFER);
            self.offer = Some(Box::new(Offer { to: successor.peer, cause, first_made, tries, times_out }));
            self.is_disturbed = true;
        }
    }
}

/// True while an address no longer belongs on `link`, but that link may be in the middle of a reconfiguration.
pub fn awaits_reconfiguration(link: LinkIndex, ranking: &Ranking, context: &Context) -> bool {
    let is_displaced = match ranking.own {
        Ok(own) => own.link != link,
        Err(reason) => matches!(reason, State::NoInterface | State::OffSubnet),
    };
    let has_carrier = context.local.link(link).is_some_and(|link| link.carrier);
    is_displaced && has_carrier && context.now < context.local.settled_at()
}

/// An address expires without our agent only if another node could then take it.
pub fn has_successor(ranking: &Ranking, link: LinkIndex, context: &Context) -> bool {
    !ranking.others.is_empty() || (ranking.unreachable > 0 && context.detector.is_cut_off(link))
}

/// The peers that there is a reason to hand over to, best first.
fn successors(address: IpAddr, ranking: &Ranking, context: &Context) -> Vec<(Candidate, Cause)> {
    let requested = context.moves.get(&address).and_then(|node| context.membership.id_of(node));
    let cause = |other: &Candidate| match ranking.own {
        Err(State::NoLocalEndpoint) => Some(Cause::Endpoints),
        Err(_) => Some(Cause::Drained),
        Ok(own) => own.place.fitness.reason_to_move(other.place.fitness, Some(other.peer) == requested),
    };
    let mut successors = Vec::from_iter(ranking.others.iter().filter_map(|other| Some((*other, cause(other)?))));
    successors.sort_unstable_by_key(|(other, _)| other.place.order());
    successors
}

/// Where every node may hold an address, one withdraws only in favour of a fitter one that really has it.
fn should_withdraw(address: IpAddr, own: OwnPlace, rules: &Rules, ranking: &Ranking, context: &Context) -> bool {
    // The last route that a router has must stay.
    let needs_route = rules.bgp.as_ref().is_some_and(|bgp| bgp.can_be_sent(address, &context.sessions));
    let has_it = |id| {
        let report = context.membership.peer(id).map(|peer| &peer.report);
        report.is_some_and(|it| if needs_route { it.announces(address) } else { it.holding(address).is_some() })
    };
    let ours = own.place.fitness;
    let is_leaving = ours.willingness.is_leaving();
    ranking.others.iter().any(|other| has_it(other.peer) && ours.gives_way_to(other.place.fitness, is_leaving))
}
