//! The other nodes' side: when this node takes an address that it does not hold. Pure functions.

use std::{net::IpAddr, time::Duration};

use super::{
    effect::Conclusion,
    owner::{Observation, Owner},
};
use crate::{
    model::{
        limits::ADDRESSES_PER_NODE,
        mac::Mac,
        report::Status,
        rules::{Locality, Rules},
        state::{Cause, State},
    },
    placement::{
        context::Context,
        eligibility::Willingness,
        layer2::{Priority, Probe, ProbeKind, Progress},
        membership::{Peer, PeerId},
        ranking::{OwnPlace, Ranking},
        time::Moment,
        timers::{FENCE_RETRY, FOREIGN_HOST_CHECK, RANK_DELAY, UNCONFIRMED_OWNER_CHECK},
    },
};

/// The pause between checks of an unconfirmed owner doubles this many times at most.
const DOUBLINGS: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub enum Plan {
    Wait,
    Probe(ProbePlan),
    /// The holder has named this node as its successor, so no probe is needed.
    AcceptOffer {
        cause: Cause,
        is_provisional: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbePlan {
    pub at: Moment,
    pub kind: ProbeKind,
    pub needed_since: Moment,
}

/// This node's place in the ranking, or why it will neither take the address nor stand by for it.
pub fn eligibility(
    address: IpAddr,
    rules: &Rules,
    owner: Owner,
    ranking: &Ranking,
    context: &Context,
) -> Result<OwnPlace, Conclusion> {
    if let Some(link) = context.local.network().owner_of(address) {
        let detail = Some(link.mac.map_or_else(|| link.name.clone(), |mac| mac.to_string().into()));
        return Err(Conclusion::of(Status { interface: Some(link.name.clone()), detail, ..Status::of(State::InUse) }));
    }
    let others_can = !ranking.others.is_empty() || (owner.holder().is_some() && !ranking.holder_is_dead);
    let complete_at = context.membership.complete_at();
    Err(match ranking.own {
        Err(reason) if others_can => Conclusion { published: false, ..Conclusion::state(reason) },
        // Nodes that start with us may turn out to suit it.
        Err(_) if context.now < complete_at => Conclusion::state(State::Pending).until(complete_at),
        Err(State::NoLocalEndpoint) => Conclusion::state(State::NoLocalEndpoint),
        Err(reason) => {
            Conclusion::of(Status { detail: Some(reason.name().into()), ..Status::of(State::NoEligibleNode) })
        }
        Ok(_) if rules.locality == Locality::Unknown && !matches!(owner, Owner::Ourselves { .. }) => {
            Conclusion::state(State::Pending)
        }
        Ok(_) if context.held >= ADDRESSES_PER_NODE => Conclusion::state(State::TooMany),
        Ok(own) => match context.removals.barred_until(address, context.now).filter(|_| others_can) {
            None => return Ok(own),
            Some(until) => {
                let interface = context.local.link(own.link).map(|link| link.name.clone());
                let detail = Some("another program keeps removing it".into());
                Conclusion::of(Status { interface, detail, ..Status::of(State::BindFailed) }).until(until)
            }
        },
    })
}

/// Where every node may hold an address: whether this one leaves it to fitter ones.
pub fn is_outranked(address: IpAddr, own: OwnPlace, rules: &Rules, ranking: &Ranking, context: &Context) -> bool {
    let ours = own.place.fitness;
    // If we can announce it, a node that cannot is no substitute.
    let needed = rules.bgp.as_ref().filter(|bgp| bgp.can_be_sent(address, &context.sessions));
    let can_serve = |id| {
        needed.is_none_or(|bgp| {
            context.membership.peer(id).is_some_and(|it| bgp.can_be_sent(address, &it.report.sessions))
        })
    };
    let is_reluctant = ours.willingness != Willingness::Takes;
    ranking.others.iter().any(|other| ours.gives_way_to(other.place.fitness, is_reluctant) && can_serve(other.peer))
}

/// What an address that one node is to hold needs from this one.
pub fn plan(
    address: IpAddr,
    seen: Observation,
    own: OwnPlace,
    is_saved: bool,
    ranking: &Ranking,
    context: &Context,
) -> Plan {
    let rank = u32::try_from(ranking.position_of(own)).unwrap_or(u32::MAX - 1);
    let probe = |at, kind, needed_since| {
        let is_for_slow_host =
            matches!(kind, ProbeKind::Fresh | ProbeKind::Careful) && may_have_slow_owner(address, seen, context);
        Plan::Probe(ProbePlan { at, kind: if is_for_slow_host { ProbeKind::Patient } else { kind }, needed_since })
    };
    let check_after =
        |pause: Duration| probe(seen.at + pause.saturating_mul(rank + 1), ProbeKind::Careful, context.now);
    let without_holder = |since: Moment, kind| match rank {
        0 => probe(since, kind, since),
        // While we have a backlog, the nodes before us have one too.
        _ => probe(since.max(context.pacer.last_backlog()) + RANK_DELAY * rank, ProbeKind::Careful, since),
    };
    match seen.owner {
        Owner::Peer { id, .. } if ranking.holder_is_dead => {
            let died = context.detector.dead_since((own.link, id)).unwrap_or(Moment::START);
            without_holder(died.max(seen.at), ProbeKind::Takeover)
        }
        Owner::Peer { id, .. } if let Some(since) = must_be_fenced_since(id, own, ranking, context) => {
            let at = if seen.at > since { seen.at + FENCE_RETRY } else { since };
            probe(at + RANK_DELAY * rank, ProbeKind::Fence, since)
        }
        Owner::Peer { id, term } => match reported_status(address, id, term, context) {
            Some(status) if !is_saved => offer_to_us(status, own, context).unwrap_or(Plan::Wait),
            // A saved report may be from before a failover, so the link has to confirm it once.
            Some(_) if seen.confirmations > 0 => Plan::Wait,
            _ if !context.local.can_send_on(own.link) => Plan::Wait,
            _ => check_after(UNCONFIRMED_OWNER_CHECK * (1 << seen.confirmations.min(DOUBLINGS))),
        },
        Owner::Foreign(_) => check_after(FOREIGN_HOST_CHECK),
        Owner::Ourselves { .. } => probe(seen.at, ProbeKind::Fresh, seen.at),
        Owner::Expired(_) | Owner::Nobody(_) => {
            without_holder(seen.at.max(context.membership.complete_at().min(context.now)), ProbeKind::Fresh)
        }
    }
}

/// Like [`Probe::progress`], but a foreign host's silence counts only while someone else replies.
pub fn progress(owner: Owner, probe: &Probe, requests: u8, context: &Context) -> Progress {
    match (probe.progress(requests, context.now), unheard_foreign_host(owner, probe, context)) {
        (Progress::SendRequest | Progress::Silent, Some(mac)) => Progress::Answered(mac),
        (progress, _) => progress,
    }
}

pub fn foreign_host_has_left(owner: Owner, probe: &Probe, context: &Context) -> bool {
    matches!(owner, Owner::Foreign(_))
        && progress(owner, probe, requests_needed(probe, context), context) == Progress::Silent
        && !context.detector.is_cut_off(probe.link)
}

/// A foreign host has missed the first requests, and no one else has replied since.
pub fn needs_isolation_check(owner: Owner, probe: &Probe, context: &Context) -> bool {
    matches!(owner, Owner::Foreign(_))
        && probe.proof_counts_from.is_some_and(|since| !context.detector.has_reply_since(probe.link, since))
}

pub fn requests_needed(probe: &Probe, context: &Context) -> u8 {
    probe.kind.requests(context.pacer.has_backlog())
}

pub fn priority(owner: Owner, probe: &Probe, context: &Context) -> Priority {
    match (probe.kind, owner) {
        (ProbeKind::Careful | ProbeKind::Patient, Owner::Foreign(_)) => Priority::Repeat,
        (ProbeKind::Careful | ProbeKind::Patient, Owner::Peer { id, .. })
            if !context.detector.is_dead((probe.link, id)) =>
        {
            Priority::Repeat
        }
        (_, Owner::Nobody(Cause::New)) => Priority::NewProbe,
        _ => Priority::Failover,
    }
}

/// The status of an address while this node waits or probes.
pub fn status(seen: Observation, probe: Option<&Probe>, context: &Context) -> Status {
    match seen.owner {
        // A busy peer's kernel replies well before its agent does, so the agent gets until the next check.
        Owner::Foreign(mac) if seen.confirmations == 0 && context.membership.with_mac(mac).is_some() => {
            Status::of(State::Pending)
        }
        Owner::Foreign(mac) => Status { detail: Some(mac.to_string().into()), ..Status::of(State::InUse) },
        Owner::Peer { .. } => Status::of(State::Standby),
        // A repair takes milliseconds, and reporting it would only invite a peer to race us for the address.
        Owner::Ourselves { cause, .. } => {
            let interface = probe.and_then(|probe| context.local.link(probe.link)).map(|link| link.name.clone());
            Status { interface, cause: Some(cause), ..Status::of(State::Held) }
        }
        Owner::Nobody(_) | Owner::Expired(_) => Status::of(State::Pending),
    }
}

/// A holder without an agent cannot hand over. It is fenced if its node is down too, or if its agent would have left.
/// On a node that is otherwise well the kernel serves on, so that a crash loop moves nothing.
fn must_be_fenced_since(holder: PeerId, own: OwnPlace, ranking: &Ranking, context: &Context) -> Option<Moment> {
    let peer = context.membership.peer(holder)?;
    let would_leave = ranking.holder_fitness.is_none_or(|fitness| {
        fitness.reason_to_move(own.place.fitness, false).is_some_and(|cause| cause != Cause::Preferred)
    });
    peer.agent_silent_since.filter(|_| would_leave || context.membership.node_is_down(peer))
}

/// We have seen that its owner is slow, or the peer that had the address has just given it up to a foreign host.
fn may_have_slow_owner(address: IpAddr, seen: Observation, context: &Context) -> bool {
    let reports_in_use =
        |(_, peer): (_, &Peer)| peer.report.get(address).is_some_and(|it| it.status.state == State::InUse);
    let was_a_peers = matches!(seen.owner, Owner::Peer { .. } | Owner::Nobody(Cause::NodeLost));
    seen.is_slow || (was_a_peers && context.membership.peers().any(reports_in_use))
}

fn unheard_foreign_host(owner: Owner, probe: &Probe, context: &Context) -> Option<Mac> {
    let Owner::Foreign(mac) = owner else { return None };
    // On a link with no gateway there may be no one else to ask.
    let has_gateway = context.local.link(probe.link).is_some_and(|link| !link.gateways.is_empty());
    let lacks_proof = has_gateway && !probe.link_is_proven && probe.requests_sent() >= requests_needed(probe, context);
    let may_be_deaf = lacks_proof || context.detector.is_cut_off(probe.link);
    (may_be_deaf && context.membership.with_mac(mac).is_none()).then_some(mac)
}

/// What the holder's report says, once it has caught up with the term that we heard on the link.
fn reported_status(address: IpAddr, holder: PeerId, term: u32, context: &Context) -> Option<&Status> {
    let entry = context.membership.peer(holder)?.report.holding(address)?;
    (entry.term >= term).then_some(entry.status)
}

fn offer_to_us(status: &Status, own: OwnPlace, context: &Context) -> Option<Plan> {
    let is_ours = status.state == State::Offered && status.detail.as_ref() == Some(context.membership.own_name());
    // After our reboot, or a partition, the holder may still go by what we reported before it.
    let is_unsettled = own.restriction.is_some() || context.detector.is_cut_off(own.link);
    let can_wait = is_unsettled && matches!(status.cause, Some(Cause::Preferred | Cause::Rebalanced));
    // An older agent takes this node for one that is merely not Ready, and would offer back what we have just given it.
    let is_shutting_down = own.restriction == Some(State::ShuttingDown);
    let plan = Plan::AcceptOffer { cause: status.cause.unwrap_or(Cause::Drained), is_provisional: status.provisional };
    (is_ours && !can_wait && !is_shutting_down).then_some(plan)
}
