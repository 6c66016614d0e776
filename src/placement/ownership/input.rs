//! The transitions that something outside causes: the kernel, a frame, a report, or failure detection.

use std::net::IpAddr;

use super::{
    address::{AddressState, Desired, Transition},
    conflict::{self, Resolution, Sender},
    effect::Effect,
    hold::{Confirmation, Hold},
    owner::{Observation, Owner},
    state::{BindFailure, Ownership},
};
use crate::{
    model::{Name, frame::Claim, network::LinkIndex, state::Cause},
    placement::{
        config::Holders,
        context::Context,
        event::Action,
        layer2::{Announcer, PendingFrame, Priority},
        membership::PeerId,
        timers::SLOW_REPLY,
    },
};

#[derive(Clone, Debug)]
pub enum Input {
    Desired(Desired),
    Unwanted,
    /// What our own report from before a restart says of an adopted address.
    Recalled {
        term: u32,
        cause: Option<Cause>,
        since: u32,
    },

    Bound,
    BindFailed(Name),
    /// The kernel no longer has it.
    Lost,
    /// The agent has stalled for so long that the address is gone, if it is one that expires.
    LifetimeOver,

    /// An agent says that it holds the address.
    Claimed {
        link: LinkIndex,
        sender: Sender,
        claim: Claim,
        is_query: bool,
    },
    /// Something that is not an agent says that it has the address.
    InUse {
        link: LinkIndex,
        sender: Sender,
        is_reply_to_us: bool,
    },
    /// A peer has let it go, and asks its holder to announce it.
    Yielded(LinkIndex, PeerId),
    ProbeSent,
    QuerySent,
    /// A peer's report has changed for the address, which it held under this term before.
    Reported {
        peer: PeerId,
        held_under: Option<u32>,
    },

    PeerDied(PeerId),
    PeerExpired(PeerId),
    /// Failure detection has forgotten the peers on this link.
    MonitorsDropped(LinkIndex),
    /// We may have been out of touch on this link, so another node may have taken the address.
    MayBeContested(LinkIndex),
    MacChanged(LinkIndex),
}

/// Whether an input has anything to do with this address. If it has, [`handle`] it and then review the address.
pub fn concerns(ip: IpAddr, address: &AddressState, input: &Input, context: &Context) -> bool {
    let hold = address.ownership.hold();
    match *input {
        Input::Desired(ref desired) => address.desired != *desired,
        Input::Recalled { .. } => matches!(address.desired, Desired::Adopted { .. } | Desired::Saved(_)),
        Input::LifetimeOver => address.ownership.active().is_some_and(|hold| hold.expires),
        Input::Claimed { link, .. } => address.link(ip, context) == Some(link),
        // Some fabrics reply for dead hosts.
        Input::InUse { link, sender, .. } if sender.peer.is_some_and(|peer| context.detector.is_dead((link, peer))) => {
            false
        }
        Input::InUse { link, .. } => {
            hold.is_some_and(|hold| hold.link == link && hold.holders == Holders::One)
                || address.ownership.probe().is_some_and(|probe| probe.link == link)
        }
        Input::QuerySent => address.ownership.announcer() == Announcer::InPacer,
        Input::PeerDied(peer) => address.last_holder() == Some(peer),
        Input::PeerExpired(peer) => address.holder() == Some(peer),
        Input::MonitorsDropped(link) => address.watched.is_some_and(|(watched_on, _)| watched_on == link),
        Input::MayBeContested(link) | Input::MacChanged(link) => hold.is_some_and(|hold| hold.link == link),
        _ => true,
    }
}

pub fn handle(ip: IpAddr, address: &mut AddressState, input: Input, context: &Context) -> Vec<Effect> {
    let mut transition = Transition { ip, address, context, effects: Vec::new() };
    let (this, now) = (&mut transition, context.now);
    match input {
        Input::Desired(desired) => set_desired(this, desired),
        Input::Unwanted => this.withdraw(),
        Input::Recalled { term, cause, since } => recall(this, term, cause, since),
        Input::Bound => bound(this),
        Input::BindFailed(error) => bind_failed(this, error),
        Input::Lost => {
            this.effects.extend(this.address.bound_on().map(|_| Effect::Removed));
            lost(this);
        }
        Input::LifetimeOver => {
            // The kernel may be a moment late, and the address must not be renewed without a holder.
            this.act(Action::Unbind(ip));
            lost(this);
        }
        Input::Claimed { link, sender, claim, is_query } => claimed(this, link, sender, claim, is_query),
        Input::InUse { sender, is_reply_to_us, .. } => in_use(this, sender, is_reply_to_us),
        Input::Yielded(link, _) if this.address.binding().is_some_and(|(held_on, _)| held_on == link) => {
            announce_again(this)
        }
        // The peer may have given way to a node that has since given way to it, and then no one announces it.
        Input::Yielded(_, peer) if this.address.holder() == Some(peer) => this.observe(Owner::Nobody(Cause::NodeLost)),
        Input::ProbeSent => probe_sent(this),
        Input::QuerySent => query_sent(this),
        Input::Reported { peer, held_under } => reported(this, peer, held_under),
        Input::PeerExpired(peer) => this.observe(Owner::Expired(peer)),
        Input::MonitorsDropped(_) => this.watch(None),
        Input::MayBeContested(_) => this.address.ownership.schedule(Announcer::Query { at: now }),
        Input::MacChanged(_) => this.address.ownership.schedule(Announcer::starting(now)),
        // The review that follows finds the holder dead.
        Input::PeerDied(_) | Input::Yielded(..) => {}
    }
    transition.effects
}

fn set_desired(this: &mut Transition, desired: Desired) {
    this.note_term(this.context.membership.highest_term(this.ip));
    let address = &mut *this.address;
    // Our last report did not have this adopted address, so we took it after all that is on record.
    if let Some(hold @ Hold { term: 0, .. }) = address.ownership.hold_mut() {
        address.highest_term = address.highest_term.saturating_add(1);
        hold.term = address.highest_term;
    }
    // Whatever kept it from every node may have gone only now, and the first in rank must get its turn.
    if let Ownership::Standby(Observation { owner: Owner::Nobody(_), at, .. }) = &mut address.ownership {
        *at = this.context.now;
    }
    address.desired = desired;
}

fn recall(this: &mut Transition, term: u32, cause: Option<Cause>, since: u32) {
    this.note_term(term);
    let Some(hold) = this.address.ownership.hold_mut() else { return };
    hold.term = hold.term.max(term);
    if hold.cause == Cause::Adopted {
        hold.cause = cause.unwrap_or(hold.cause);
        this.effects.push(Effect::HeldSince(since));
    }
}

/// Binding, Restoring or Degraded to Active.
fn bound(this: &mut Transition) {
    let (hold, cause, needed_since) = match &this.address.ownership {
        Ownership::Binding { hold, needed_since } => (hold, hold.cause, *needed_since),
        Ownership::Restoring { hold, needed_since } => (hold, Cause::Restored, *needed_since),
        Ownership::Degraded { hold, failure } => (hold, hold.cause, failure.needed_since),
        _ => return,
    };
    let now = this.context.now;
    this.address.ownership = Ownership::Active { hold: hold.clone(), announcer: Announcer::starting(now) };
    this.act(Action::Acquired { address: this.ip, cause, waited: now.since(needed_since) });
}

/// Any holding state to Degraded.
fn bind_failed(this: &mut Transition, error: Name) {
    let (hold, needed_since) = match &this.address.ownership {
        Ownership::Binding { hold, needed_since } | Ownership::Restoring { hold, needed_since } => {
            (hold, *needed_since)
        }
        Ownership::Degraded { hold, failure } => (hold, failure.needed_since),
        Ownership::Active { hold, .. } => (hold, this.context.now),
        _ => return,
    };
    let (hold, failure) = (Hold { is_disturbed: true, ..hold.clone() }, Box::new(BindFailure { error, needed_since }));
    this.address.ownership = Ownership::Degraded { hold, failure };
}

/// Active to Standby. A peer may have taken the address since it expired, so it is probed for like any other.
///
/// A loss during a bind is ignored, because it is about the binding before.
fn lost(this: &mut Transition) {
    if let Some(hold @ &Hold { link, term, cause, taken_while_cut_off, .. }) = this.address.ownership.active() {
        let owner = Owner::Ourselves { link, term, cause, taken_while_cut_off, is_provisional: hold.is_provisional() };
        this.address.ownership = Ownership::Standby(Observation::new(owner, this.context.now));
    }
}

fn claimed(this: &mut Transition, link: LinkIndex, sender: Sender, claim: Claim, is_query: bool) {
    let (ownership, context) = (&this.address.ownership, this.context);
    match (ownership.hold(), sender.peer) {
        (Some(Hold { holders: Holders::Every, .. }), _) => {}
        (Some(hold), _) => resolve(this, conflict::on_claim(ownership, hold, sender, claim, context), sender),
        (None, Some(id)) => {
            // A query or a weak claim does not unseat a holder that is alive.
            let is_alive = |other: PeerId| other != id && !context.detector.is_dead((link, other));
            let is_firm = !is_query && !claim.cut_off;
            if is_firm || ownership.probe().is_some() || !this.address.holder().is_some_and(is_alive) {
                this.observe(Owner::Peer { id, term: claim.term });
            }
            this.note_term(claim.term);
        }
        (None, None) => this.probe().into_iter().for_each(|probe| probe.reply_heard(sender.mac)),
    }
}

fn in_use(this: &mut Transition, sender: Sender, is_reply_to_us: bool) {
    let Some(hold) = this.address.ownership.hold_mut() else {
        return this.probe().into_iter().for_each(|probe| probe.reply_heard(sender.mac));
    };
    let resolution = if sender.peer.is_some() {
        let replies = hold.contention().count_untagged_reply(this.context.now);
        conflict::on_untagged(this.ip, hold, sender, replies, this.context)
    } else {
        conflict::on_foreign_host(hold, is_reply_to_us)
    };
    resolve(this, resolution, sender);
}

fn reported(this: &mut Transition, peer: PeerId, held_under: Option<u32>) {
    let (ip, context) = (this.ip, this.context);
    let claim = context.membership.claim_of(peer, ip);
    this.note_term(claim.map_or(0, |claim| claim.term));
    let (ownership, link) = (&this.address.ownership, this.address.link(ip, context));
    if let Some((hold, claim)) = ownership.hold().filter(|hold| hold.holders == Holders::One).zip(claim) {
        // A report has no MAC. With ours in its place, the names break a tie.
        let mac = context.local.link(hold.link).and_then(|link| link.mac).unwrap_or_default();
        let sender = Sender { mac, peer: Some(peer) };
        resolve(this, conflict::on_report(ownership, hold, sender, claim, context), sender);
    } else if let Some(owner) =
        this.address.owner().and_then(|it| it.after_report(ip, (peer, held_under), link, context))
    {
        this.observe(owner);
    }
}

fn probe_sent(this: &mut Transition) {
    let context = this.context;
    if let Some(probe) = this.probe().filter(|probe| probe.is_in_pacer()) {
        probe.request_sent(context.timers, context.now);
        probe.link_is_proven |=
            probe.proof_counts_from.is_some_and(|since| context.detector.has_reply_since(probe.link, since));
    }
}

fn query_sent(this: &mut Transition) {
    this.address.ownership.hold_mut().into_iter().for_each(|hold| hold.confirmation = Confirmation::Querying);
    this.address.ownership.schedule(Announcer::Listen { at: this.context.now + SLOW_REPLY });
}

fn resolve(this: &mut Transition, resolution: Resolution, sender: Sender) {
    let now = this.context.now;
    match resolution {
        Resolution::Ignore => {}
        Resolution::Query(pause) => this.address.ownership.schedule(Announcer::Query { at: now + pause }),
        Resolution::Yield(term) => give_up(this, sender, term),
        Resolution::YieldToSlowHost => {
            give_up(this, sender, 0);
            if let Ownership::Standby(seen) = &mut this.address.ownership {
                seen.is_slow = true;
            }
        }
        Resolution::Defend => defend(this, sender),
        Resolution::Prevail(term) => {
            // Other nodes go by the term, so the winner's must be the higher.
            if let Some(hold) = this.address.ownership.hold_mut().filter(|hold| hold.term <= term) {
                hold.term = term.saturating_add(1);
                this.effects.push(Effect::TermRaised);
            }
            this.note_term(this.address.own_term().max(term));
            announce_again(this);
        }
    }
}

/// Any holding state to Standby.
fn give_up(this: &mut Transition, to: Sender, term: u32) {
    // Our kernel may have replied to clients since the winner last announced. A successor repeats itself anyway.
    if this.address.ownership.hold().is_some_and(|hold| to.peer.is_none() || hold.successor() != to.peer) {
        this.effects.push(Effect::Queue(PendingFrame::Yielded, Priority::Failover));
        this.act(Action::Conflict { address: this.ip, mac: to.mac });
    }
    this.note_term(term);
    this.release();
    this.observe(to.peer.map_or(Owner::Foreign(to.mac), |id| Owner::Peer { id, term }));
}

fn defend(this: &mut Transition, against: Sender) {
    let (is_covered, now) = (this.address.ownership.announcer().has_one_left(), this.context.now);
    let Some(defence) = this.address.ownership.hold_mut().map(|hold| &mut hold.contention().defence) else { return };
    let is_new = defence.claim_heard(against.mac, now);
    if !is_covered {
        let schedule = defence.schedule(now);
        this.address.ownership.schedule(schedule);
    }
    if is_new {
        this.act(Action::Conflict { address: this.ip, mac: against.mac });
    }
}

fn announce_again(this: &mut Transition) {
    this.address.ownership.hold_mut().into_iter().for_each(|hold| hold.contention().untagged_replies = 0);
    this.address.ownership.schedule(Announcer::starting(this.context.now));
}
