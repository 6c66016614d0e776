//! Who has an address that this node does not hold, as far as frames and reports have shown.

use std::net::IpAddr;

use crate::{
    model::{frame::Claim, mac::Mac, network::LinkIndex, state::Cause},
    placement::{context::Context, membership::PeerId, time::Moment},
};

/// A foreign host's MAC is refreshed once in this many checks.
const CHECKS_PER_MAC: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// With the cause that taking it would have.
    Nobody(Cause),
    Peer {
        id: PeerId,
        term: u32,
    },
    /// The peer had it, and its addresses have expired.
    Expired(PeerId),
    /// We had it on this link, under this term and for this cause, and the kernel lost it.
    Ourselves {
        link: LinkIndex,
        term: u32,
        cause: Cause,
        taken_while_cut_off: bool,
        is_provisional: bool,
    },
    /// A machine or a program that is not extip.
    Foreign(Mac),
}

#[derive(Clone, Copy, Debug)]
pub struct Observation {
    pub owner: Owner,
    /// When we learned it, or last checked it.
    pub at: Moment,
    /// How many times in a row it has been confirmed since.
    pub confirmations: u8,
    /// The foreign host has replied too late for an ordinary probe.
    pub is_slow: bool,
}

impl Owner {
    /// The peer with the strongest claim in any report.
    pub fn by_reports(address: IpAddr, otherwise: Cause, context: &Context) -> Owner {
        let best = context.membership.best_claim(address);
        best.map_or(Owner::Nobody(otherwise), |(id, claim)| Owner::Peer { id, term: claim.term })
    }

    /// The peer that has this MAC, if its report claims the address.
    pub fn by_mac(address: IpAddr, mac: Mac, context: &Context) -> Option<Owner> {
        let id = context.membership.with_mac(mac)?;
        Some(Owner::Peer { id, term: context.membership.claim_of(id, address)?.term })
    }

    /// The peer that holds the address.
    pub fn holder(self) -> Option<PeerId> {
        if let Owner::Peer { id, .. } = self { Some(id) } else { None }
    }

    /// The peer that holds the address, or held it last.
    pub fn last_holder(self) -> Option<PeerId> {
        if let Owner::Expired(id) = self { Some(id) } else { self.holder() }
    }

    /// The cause under which this node would take the address.
    pub fn cause_of_taking(self) -> Cause {
        match self {
            Owner::Nobody(cause) | Owner::Ourselves { cause, .. } => cause,
            Owner::Peer { .. } => Cause::NodeLost,
            Owner::Expired(_) => Cause::AgentLost,
            Owner::Foreign(_) => Cause::New,
        }
    }

    /// The owner after `peer`'s report has changed, if that tells us anything. `held_under` is its earlier term.
    pub fn after_report(
        self,
        address: IpAddr,
        (peer, held_under): (PeerId, Option<u32>),
        link: Option<LinkIndex>,
        context: &Context,
    ) -> Option<Owner> {
        let is_dead = |peer| link.is_some_and(|link| context.detector.is_dead((link, peer)));
        let Some(Claim { term: claimed, cut_off }) = context.membership.claim_of(peer, address) else {
            // The link may have told us of a later term than the report that has just let go.
            let has_let_go = matches!(self, Owner::Peer { id, term } if id == peer && held_under >= Some(term));
            return has_let_go.then(|| Owner::by_reports(address, Cause::NodeLost, context));
        };
        let is_news = match self {
            Owner::Peer { id, term } if id == peer => claimed > term,
            Owner::Peer { id, term } => !is_dead(peer) && (is_dead(id) || (claimed > term && !cut_off)),
            Owner::Ourselves { .. } => false,
            // A peer that hears no one has not found the foreign host gone.
            Owner::Foreign(_) => !cut_off && !is_dead(peer),
            Owner::Nobody(_) | Owner::Expired(_) => true,
        };
        is_news.then_some(Owner::Peer { id: peer, term: claimed })
    }

    /// The owner, if membership has changed it: its peer has left, or a foreign host has turned out to be a peer.
    pub fn after_membership_change(self, address: IpAddr, context: &Context) -> Option<Owner> {
        match self {
            Owner::Foreign(mac) => Owner::by_mac(address, mac, context),
            _ if self.last_holder().is_some_and(|id| context.membership.peer(id).is_none()) => {
                Some(Owner::by_reports(address, Cause::NodeLost, context))
            }
            _ => None,
        }
    }
}

impl Observation {
    pub fn new(owner: Owner, at: Moment) -> Self {
        Observation { owner, at, confirmations: 0, is_slow: false }
    }

    pub fn then(self, owner: Owner, at: Moment) -> Self {
        let confirmations = if owner == self.owner { self.confirmations.saturating_add(1) } else { 0 };
        Observation { owner, at, confirmations, is_slow: self.is_slow && matches!(owner, Owner::Foreign(_)) }
    }

    /// A kernel has replied to our probe, and no agent has added its claim.
    pub fn after_reply(self, address: IpAddr, from: Mac, context: &Context) -> Self {
        let owner = match (self.owner, Owner::by_mac(address, from, context)) {
            (Owner::Peer { id, .. }, _) if context.membership.with_mac(from) == Some(id) => self.owner,
            (_, Some(peer)) => peer,
            // Two foreign hosts may take turns at replying first, and that is no news.
            (Owner::Foreign(_), None) if self.confirmations % CHECKS_PER_MAC != CHECKS_PER_MAC - 1 => self.owner,
            (_, None) => Owner::Foreign(from),
        };
        let next = self.then(owner, context.now);
        Observation { confirmations: if next.confirmations == CHECKS_PER_MAC { 1 } else { next.confirmations }, ..next }
    }
}
