//! What a holder decides when someone else says that it has the address. Pure functions.

use std::{net::IpAddr, time::Duration};

use super::{hold::Hold, state::Ownership};
use crate::{
    model::{frame::Claim, mac::Mac},
    placement::{context::Context, layer2::Announcer, membership::PeerId, timers::CONFLICT_QUERY},
};

/// A peer's kernel that replies this often, with no claim from its agent, has no agent that could yield.
const UNTAGGED_REPLIES: u8 = 3;
/// The same for a peer with the weaker claim, while no Lease vouches for its agent. It may be slow to let go.
const UNTAGGED_REPLIES_OF_A_LOSER: u8 = 10;

/// The sender of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub mac: Mac,
    pub peer: Option<PeerId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Resolution {
    Ignore,
    /// Let go. The sender holds the address under this term.
    Yield(u32),
    /// Keep it under a higher term than this, and announce it again, so that clients' caches end up pointing here.
    Prevail(u32),
    /// Let go. A foreign host had the address first, and was too slow for our probes.
    YieldToSlowHost,
    /// Keep it, and report a foreign host.
    Defend,
    /// Ask the link after this pause, so that the other agent states its claim.
    Query(Duration),
}

/// Another agent says that it holds the address.
pub fn on_claim(ownership: &Ownership, hold: &Hold, sender: Sender, claim: Claim, context: &Context) -> Resolution {
    // While we would know of any new peer, an unknown sender is a foreign host, whatever it says.
    if sender.peer.is_none() && context.knows_every_peer() {
        return Resolution::Defend;
    }
    // Our successor wins even while its claims are weak. Otherwise it would take the standing offer again and again.
    let is_successor = sender.peer.is_some() && sender.peer == hold.successor() && claim.term > hold.term;
    if is_successor || matches!(ownership, Ownership::Degraded { .. }) || loses_to(hold, sender, claim, context) {
        Resolution::Yield(claim.term)
    } else {
        Resolution::Prevail(claim.term)
    }
}

/// A foreign host replies for the address, announces it, or sends from it.
pub fn on_foreign_host(hold: &Hold, is_reply_to_us: bool) -> Resolution {
    let was_first = is_reply_to_us && hold.is_provisional();
    if was_first { Resolution::YieldToSlowHost } else { Resolution::Defend }
}

/// A peer does that with no agent's tag, for the `replies`th time.
///
/// Its kernel does so just before its agent speaks. The peer may also have no agent, or the fabric strips tags.
pub fn on_untagged(address: IpAddr, hold: &Hold, sender: Sender, replies: u8, context: &Context) -> Resolution {
    let peer = sender.peer.and_then(|id| context.membership.peer(id));
    let Some((peer, claim)) = peer.and_then(|peer| Some((peer, peer.claim(address)?))) else {
        return if replies >= UNTAGGED_REPLIES { Resolution::Defend } else { Resolution::Query(CONFLICT_QUERY) };
    };
    // Our successor's report may still have a claim from before a partition, which it is about to give up.
    let has_succeeded = hold.successor() == sender.peer && claim.term > hold.term;
    // A running agent with the weaker claim lets go by itself, however long its kernel takes over many addresses.
    let has_agent = context.knows_every_peer() && !peer.agent_is_gone();
    match loses_to(hold, sender, claim, context) {
        _ if has_succeeded => Resolution::Yield(claim.term),
        true if replies >= UNTAGGED_REPLIES => Resolution::Yield(claim.term),
        false if !has_agent && replies >= UNTAGGED_REPLIES_OF_A_LOSER => Resolution::Yield(claim.term),
        // The likely loser asks sooner, so that it is the first to give up.
        true => Resolution::Query(CONFLICT_QUERY / 4),
        false => Resolution::Query(CONFLICT_QUERY),
    }
}

/// A peer's report claims the address. It may be stale, so where we can ask the link, it is only a reason to.
pub fn on_report(ownership: &Ownership, hold: &Hold, sender: Sender, claim: Claim, context: &Context) -> Resolution {
    if context.local.can_send_on(hold.link) {
        // The holder of an older claim settles it, once it reads our report.
        let must_ask = claim.term >= hold.term || ownership.announcer() == Announcer::Idle;
        return if must_ask { Resolution::Query(Duration::ZERO) } else { Resolution::Ignore };
    }
    match sender.peer.and_then(|id| context.membership.peer(id)) {
        // Before the first lists, the report may be a saved one.
        Some(peer) if !peer.agent_is_gone() && context.membership.is_synced() => {
            on_claim(ownership, hold, sender, claim, context)
        }
        _ => Resolution::Ignore,
    }
}

/// A node that hears others beats one that did not. Then the later acquisition wins, then the higher MAC or name.
fn loses_to(hold: &Hold, sender: Sender, claim: Claim, context: &Context) -> bool {
    let own_mac = context.local.link(hold.link).and_then(|link| link.mac).unwrap_or_default();
    let name = sender.peer.and_then(|id| context.membership.peer(id)).map(|peer| &peer.name);
    let ours =
        (!context.detector.is_cut_off(hold.link), hold.claimed_term(), own_mac, Some(context.membership.own_name()));
    (!claim.cut_off, claim.term, sender.mac, name) > ours
}
