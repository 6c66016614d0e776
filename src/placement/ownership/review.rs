//! The transitions that this node decides on: to probe, to bind, to offer and to release.

use std::{net::IpAddr, sync::Arc};

use super::{
    address::{AddressState, Desired, Transition},
    effect::{Conclusion, Effect},
    hold::{Confirmation, Decision, Hold, awaits_reconfiguration, has_successor},
    owner::{Observation, Owner},
    standby::{self, Plan, ProbePlan},
    state::Ownership,
};
use crate::{
    model::{
        bgp::{Advertisement, Route, RouteStage},
        network::{Link, LinkIndex},
        report::Status,
        rules::Rules,
        state::{Cause, State},
    },
    placement::{
        config::Holders,
        context::Context,
        detection::Paths,
        event::Action,
        layer2::{Announcement, Announcer, PendingFrame, Priority, Probe, ProbeKind, Progress},
        membership::Peer,
        ranking::{Ranking, STANDBYS},
        time::Moment,
        timers::{CONFIRMATION_QUERY, FOREIGN_HOST_CHECK},
    },
};

/// How this node would hold an address.
#[derive(Clone, Copy)]
struct BindOptions {
    link: LinkIndex,
    holders: Holders,
    expires: bool,
}

impl BindOptions {
    fn can_probe(self, context: &Context) -> bool {
        self.holders == Holders::One && context.local.can_send_on(self.link)
    }
}

/// Looks at an address after an input, a change of the context, or its timer.
///
/// There is no conclusion if the address has just been released. Carry out the effects, and review it again.
pub fn review(ip: IpAddr, address: &mut AddressState, context: &Context) -> (Option<Conclusion>, Vec<Effect>) {
    let desired = address.desired.clone();
    let mut transition = Transition { ip, address, context, effects: Vec::new() };
    let this = &mut transition;
    let conclusion = match desired {
        Desired::Refused(state) => {
            this.withdraw();
            Some(Conclusion::state(state))
        }
        Desired::Adopted { link, expires } => Some(review_adopted(this, link, expires)),
        Desired::Wanted(rules) | Desired::Saved(rules) => review_wanted(this, &rules),
    };
    (conclusion, transition.effects)
}

/// Before the first list, an address that we had is restored if it is lost, and nothing more is done.
fn review_adopted(this: &mut Transition, link: LinkIndex, expires: bool) -> Conclusion {
    let context = this.context;
    let holders = context.mode.holders_on(context.local.link(link));
    if !is_usable(link, context) {
        this.withdraw();
        return Conclusion::state(State::NoCarrier);
    }
    this.address.ownership.hold_mut().into_iter().for_each(|hold| hold.holders = holders);
    match this.address.ownership.observation() {
        Some(seen @ Observation { owner: Owner::Nobody(_) | Owner::Ourselves { .. }, at, .. })
            if context.local.network().owner_of(this.ip).is_none() =>
        {
            let options = BindOptions { link, holders, expires: expires && holders == Holders::One };
            probe(this, seen, ProbePlan { at, kind: ProbeKind::Fresh, needed_since: at }, options)
        }
        _ => conclude(this),
    }
}

fn is_usable(link: LinkIndex, context: &Context) -> bool {
    context.local.link(link).is_some_and(|link| link.carrier || context.mode.holders_on(Some(link)) == Holders::Every)
}

fn review_wanted(this: &mut Transition, rules: &Rules) -> Option<Conclusion> {
    let (ip, context) = (this.ip, this.context);
    if let Some(owner) = this.address.owner().and_then(|owner| owner.after_membership_change(ip, context)) {
        this.observe(owner);
    }
    let link = context.link_for(ip, rules);
    let ranking = context.rank(ip, rules, this.address.last_holder(), link);
    if let Some(link @ Link { index, .. }) = link {
        this.effects.extend(rules.gateway.map(|gateway| Effect::RememberGateway(*index, gateway)));
        let monitor = |&(peer, theirs)| Effect::Monitor((*index, peer), Paths::between(link, theirs));
        this.effects.extend(ranking.unmonitored.iter().map(monitor));
    }
    let holders = context.holders(rules, link);
    if let Some(seen) = this.address.ownership.observation() {
        return Some(review_standby(this, seen, rules, &ranking, holders));
    }
    match review_hold(this, rules, &ranking, holders) {
        Decision::KeepUntil(at) => Some(conclude(this).until(at)),
        Decision::Release => {
            this.release();
            None
        }
    }
}

fn review_hold(this: &mut Transition, rules: &Rules, ranking: &Ranking, holders: Holders) -> Decision {
    let (address, context, is_saved) = (this.ip, this.context, this.address.is_saved());
    let Some(hold) = this.address.ownership.hold_mut() else { return Decision::Release };
    // We hear others again, and no earlier holder has come forward.
    if hold.taken_while_cut_off && !context.detector.is_cut_off(hold.link) {
        hold.taken_while_cut_off = false;
        this.address.highest_term = this.address.highest_term.max(hold.term);
        this.effects.push(Effect::TermRaised);
    }
    if is_saved {
        hold.holders = context.holders(rules, context.local.link(hold.link));
        return if is_usable(hold.link, context) { Decision::KeepUntil(Moment::NEVER) } else { Decision::Release };
    }
    if awaits_reconfiguration(hold.link, ranking, context) {
        return Decision::KeepUntil(context.local.settled_at());
    }
    if let Err(State::NoInterface | State::NoCarrier) = ranking.own {
        return Decision::Release;
    }
    let link = ranking.own.map_or(hold.link, |own| own.link);
    let expires = holders == Holders::One && has_successor(ranking, link, context);
    let (changes_link, changes_expiry) = (link != hold.link, expires != hold.expires);
    // Every node has it, and no one has asked the new link whether it is free.
    if changes_link && (hold.holders, holders) == (Holders::Every, Holders::One) {
        return Decision::Release;
    }
    (hold.link, hold.holders, hold.expires) = (link, holders, expires);
    let decision = hold.decide(address, rules, ranking, context);
    // A successor that is far from us on the ring may have died since its last visit.
    this.effects.extend(hold.successor().map(|peer| Effect::Visit((link, peer))));
    let last_resort = hold.last_resort(ranking).filter(|_| decision != Decision::Release);
    if changes_link {
        // Active to Restoring.
        if let Some(hold) = this.address.ownership.active() {
            this.address.ownership = Ownership::Restoring { hold: hold.clone(), needed_since: context.now };
        }
        this.act(Action::Bind { address, link, expires });
    } else if changes_expiry {
        this.act(Action::Adjust { address, link, expires });
    }
    this.effects.extend(last_resort.map(Effect::LastResort));
    decision
}

fn review_standby(
    this: &mut Transition,
    mut seen: Observation,
    rules: &Rules,
    ranking: &Ranking,
    holders: Holders,
) -> Conclusion {
    let (ip, context) = (this.ip, this.context);
    // A network manager that reconfigures a link removes our address along with the node's.
    if let Owner::Ourselves { link, .. } = seen.owner
        && awaits_reconfiguration(link, ranking, context)
        && context.local.network().owner_of(ip).is_none()
    {
        let options =
            BindOptions { link, holders, expires: holders == Holders::One && has_successor(ranking, link, context) };
        let plan = ProbePlan { at: seen.at, kind: ProbeKind::Fresh, needed_since: seen.at };
        return probe(this, seen, plan, options).until(context.local.settled_at());
    }
    let own = match standby::eligibility(ip, rules, seen.owner, ranking, context) {
        Ok(own) => own,
        Err(conclusion) => {
            this.withdraw();
            return conclusion;
        }
    };
    let options = BindOptions { link: own.link, holders, expires: false };
    // Only a probe can show that a saved address is free.
    if this.address.is_saved() && !options.can_probe(context) && !matches!(seen.owner, Owner::Ourselves { .. }) {
        return Conclusion::state(State::Standby);
    }
    if holders == Holders::Every {
        if standby::is_outranked(ip, own, rules, ranking, context) {
            return Conclusion::state(own.restriction.unwrap_or(State::Standby));
        }
        return bind(this, seen.owner, options, Cause::New, false, seen.at);
    }

    let is_monitored = |peer: &_| {
        context.detector.has_monitor((own.link, *peer)) || ranking.unmonitored.iter().any(|(id, _)| id == peer)
    };
    let position = ranking.position_of(own);
    let watched = seen.owner.holder().filter(|holder| position < STANDBYS && is_monitored(holder));
    this.watch(watched.map(|peer| (own.link, peer)));
    // The nodes before us may be dead too, and those far from us on the ring are seldom visited.
    if ranking.holder_is_dead && position < 2 * STANDBYS {
        this.effects.extend(ranking.before(own).map(|other| Effect::Visit((own.link, other.peer))));
    }
    let has_live_holder = seen.owner.last_holder().is_some() && !ranking.holder_is_dead;
    let options = BindOptions { expires: has_live_holder || has_successor(ranking, own.link, context), ..options };

    // Each node checks on a foreign host at its own pace, so a fitter node must get the time to see it gone too.
    if this.address.ownership.probe().is_some_and(|probe| standby::foreign_host_has_left(seen.owner, probe, context))
        && ranking.others.iter().any(|other| other.place.fitness < own.place.fitness)
    {
        seen = seen.then(Owner::Nobody(Cause::New), context.now + FOREIGN_HOST_CHECK);
        this.address.ownership = Ownership::Standby(seen);
    }
    match standby::plan(ip, seen, own, this.address.is_saved(), ranking, context) {
        Plan::Probe(plan) => probe(this, seen, plan, options),
        Plan::AcceptOffer { cause, is_provisional } => {
            this.stop_probing();
            bind(this, seen.owner, options, cause, is_provisional, context.now)
        }
        Plan::Wait => {
            this.stop_probing();
            conclude(this)
        }
    }
}

/// Standby to Probing when the plan's time has come, and from there to Binding or back.
fn probe(this: &mut Transition, seen: Observation, plan: ProbePlan, options: BindOptions) -> Conclusion {
    let (context, now, link) = (this.context, this.context.now, options.link);
    let earliest = match seen.owner {
        Owner::Ourselves { .. } => plan.at,
        _ => context.membership.complete_at().max(context.detector.may_take_at(link)),
    };
    let is_running = this.probe().is_some_and(|probe| probe.link == link && !probe.has_stalled(now));
    if now < earliest || (now < plan.at && !is_running) {
        this.stop_probing();
        return conclude(this).until(plan.at.max(earliest));
    }
    if !is_running {
        this.address.ownership =
            Ownership::Probing(seen, Box::new(Probe::new(link, plan.kind, plan.needed_since, now)));
    }
    let Some(probe) = this.probe() else { return conclude(this) };
    let requests = if options.can_probe(context) { standby::requests_needed(probe, context) } else { 0 };
    match standby::progress(seen.owner, probe, requests, context) {
        Progress::Waiting(until) => conclude(this).until(until),
        Progress::SendRequest => {
            probe.request_queued();
            let check =
                standby::needs_isolation_check(seen.owner, probe, context).then_some(Effect::CheckIsolation(link));
            let request = Effect::Queue(PendingFrame::Probe, standby::priority(seen.owner, probe, context));
            this.effects.extend(check.into_iter().chain([request]));
            conclude(this)
        }
        Progress::Answered(mac) => {
            let was_patient = probe.kind == ProbeKind::Patient;
            let next = seen.after_reply(this.ip, mac, context);
            let is_slow = was_patient && matches!(next.owner, Owner::Foreign(_));
            this.address.ownership = Ownership::Standby(Observation { is_slow, ..next });
            conclude(this).until(now)
        }
        Progress::Silent => {
            let is_takeover = matches!(probe.kind, ProbeKind::Takeover | ProbeKind::Fence)
                || matches!(seen.owner, Owner::Ourselves { .. } | Owner::Expired(_))
                || seen.owner.holder().is_some_and(|peer| context.detector.is_dead((link, peer)));
            // A node that took it while it was cut off could not hear a foreign host.
            let was_proven_free = is_takeover
                && !matches!(seen.owner, Owner::Peer { term: 0, .. } | Owner::Ourselves { is_provisional: true, .. });
            let cause = if probe.kind == ProbeKind::Fence { Cause::AgentLost } else { seen.owner.cause_of_taking() };
            let needed_since = probe.needed_since;
            bind(this, seen.owner, options, cause, !was_proven_free, needed_since)
        }
    }
}

/// Standby or Probing to Binding, or to Restoring if the address was ours. Every acquisition passes through here.
fn bind(
    this: &mut Transition,
    from: Owner,
    options: BindOptions,
    cause: Cause,
    is_provisional: bool,
    needed_since: Moment,
) -> Conclusion {
    let BindOptions { link, holders, expires } = options;
    let mut hold = Hold::new(link, this.address.highest_term.saturating_add(1), cause, holders, expires);
    // Only a probe can confirm it.
    if is_provisional && options.can_probe(this.context) {
        hold.confirmation = Confirmation::Provisional;
    }
    match from {
        Owner::Ourselves { term, cause, taken_while_cut_off, .. } => {
            (hold.term, hold.cause, hold.taken_while_cut_off) = (term, cause, taken_while_cut_off);
        }
        // Only if we take it after an unanswered probe, and not after its holder's offer.
        _ => hold.taken_while_cut_off = this.probe().is_some() && this.context.detector.is_cut_off(link),
    }
    this.watch(None);
    this.note_term(hold.claimed_term());
    this.address.ownership = match from {
        Owner::Ourselves { .. } => Ownership::Restoring { hold, needed_since },
        _ => Ownership::Binding { hold, needed_since },
    };
    this.act(Action::Bind { address: this.ip, link, expires });
    conclude(this)
}

/// Queues the announcement that is due, if any, and gives the status of the state that the address is in now.
fn conclude(this: &mut Transition) -> Conclusion {
    let (ip, context) = (this.ip, this.context);
    let advertisement = this.address.rules().and_then(|rules| rules.bgp.clone());
    let held = |hold: &mut Hold| held(ip, hold, advertisement, context);
    match &mut this.address.ownership {
        Ownership::Standby(seen) => Conclusion::of(standby::status(*seen, None, context)),
        Ownership::Probing(seen, probe) => Conclusion::of(standby::status(*seen, Some(probe), context)),
        Ownership::Binding { hold, .. } => Conclusion::state(State::Pending).until(held(hold).next_review),
        Ownership::Restoring { hold, .. } => held(hold),
        Ownership::Degraded { hold, failure } => {
            let Conclusion { status, next_review, .. } = held(hold);
            let status = Status {
                state: State::BindFailed,
                cause: None,
                detail: Some(failure.error.clone()),
                route: None,
                ..status
            };
            Conclusion::of(status).until(next_review)
        }
        Ownership::Active { hold, announcer } => {
            this.effects.extend(announce(hold, announcer, context));
            confirm(hold, announcer, context);
            held(hold).until(announcer.due())
        }
    }
}

fn held(ip: IpAddr, hold: &mut Hold, advertisement: Option<Arc<Advertisement>>, context: &Context) -> Conclusion {
    let conflict = hold.contention.as_mut().and_then(|contention| contention.defence.poll(context.now));
    let offer = hold.offer.as_ref().and_then(|offer| Some((offer.cause, context.membership.peer(offer.to)?)));
    let (state, cause, detail) = match offer {
        Some((cause, successor)) => (State::Offered, cause, Some(successor.name.clone())),
        None => (State::Held, hold.cause, conflict.map(|(mac, _)| mac.to_string().into())),
    };
    let interface = context.local.link(hold.link).map(|link| link.name.clone());
    let claims_too = |(id, peer): (_, &Peer)| {
        Some(id) != hold.successor()
            && !peer.agent_is_gone()
            && peer.claim(ip).is_some_and(|it| it.term >= hold.claimed_term())
    };
    let every_node = hold.holders == Holders::Every;
    let duplicate = !every_node && context.membership.peers().any(claims_too);
    let stage = hold.withdrawal.as_ref().map_or(RouteStage::Announced, |withdrawal| withdrawal.stage(context.now));
    let route = advertisement.map(|advertisement| Route { advertisement, stage });
    // Only an offer says so, or each new address would cost one more write of the report.
    let provisional = state == State::Offered && hold.is_provisional();
    let status = Status { state, interface, cause: Some(cause), detail, every_node, duplicate, provisional, route };
    Conclusion::of(status).until(conflict.map_or(Moment::NEVER, |(_, forgotten_at)| forgotten_at))
}

/// Once its announcements are over, a provisional address is asked about once more, and then confirmed.
fn confirm(hold: &mut Hold, announcer: &mut Announcer, context: &Context) {
    hold.confirmation = match hold.confirmation {
        Confirmation::Confirmed => return,
        _ if *announcer != Announcer::Idle => return,
        // A foreign host's reply might not reach us, so we ask when we hear others again.
        _ if context.detector.is_cut_off(hold.link) => Confirmation::Provisional,
        Confirmation::Provisional => {
            // Each defence would put off a later query, for as long as a foreign host keeps sending.
            let is_claimed = hold.contention.as_mut().and_then(|it| it.defence.poll(context.now)).is_some();
            *announcer =
                Announcer::Confirm { at: if is_claimed { context.now } else { context.now + CONFIRMATION_QUERY } };
            Confirmation::Provisional
        }
        Confirmation::Querying => Confirmation::Confirmed,
    };
}

fn announce(hold: &mut Hold, announcer: &mut Announcer, context: &Context) -> Option<Effect> {
    let announcement = announcer.poll(context.local.can_send_on(hold.link), context.now)?;
    if *announcer == Announcer::Idle {
        hold.contention.iter_mut().for_each(|contention| contention.untagged_replies = 0);
    }
    let (frame, priority) = match announcement {
        Announcement::Nothing => return None,
        Announcement::Query if hold.holders == Holders::Every => return None,
        Announcement::Query => (PendingFrame::Query, Priority::NewAnnouncement),
        Announcement::First if hold.cause == Cause::New && !hold.is_disturbed => {
            (PendingFrame::Announcement, Priority::NewAnnouncement)
        }
        Announcement::First => (PendingFrame::Announcement, Priority::Failover),
        Announcement::Repeat => (PendingFrame::Announcement, Priority::Repeat),
    };
    Some(Effect::Queue(frame, priority))
}
