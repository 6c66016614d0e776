//! One address on this node, and the few transitions that inputs and reviews share.

use std::{net::IpAddr, sync::Arc};

use super::{
    effect::Effect,
    hold::Hold,
    owner::{Observation, Owner},
    state::Ownership,
};
use crate::{
    model::{
        frame::Claim,
        network::LinkIndex,
        rules::Rules,
        state::{Cause, State},
    },
    placement::{
        config::Holders,
        context::Context,
        detection::PeerLink,
        event::Action,
        layer2::{Announcer, Probe},
        membership::PeerId,
        time::Moment,
    },
};

#[derive(Debug)]
pub struct AddressState {
    pub desired: Desired,
    pub(super) ownership: Ownership,
    /// The highest term that anyone was seen to hold it under.
    pub(super) highest_term: u32,
    /// The holder, while this node is one of its standbys.
    pub(super) watched: Option<PeerLink>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Desired {
    /// It was on the link when the agent started, and no list has said yet whether it is wanted.
    Adopted {
        link: LinkIndex,
        expires: bool,
    },
    Wanted(Arc<Rules>),
    /// The saved state has it, with these rules. They are enough to take it over, and no reason to let it go.
    Saved(Arc<Rules>),
    /// It must never be bound, for this reason.
    Refused(State),
}

/// One address while an input or a review changes it.
pub(super) struct Transition<'a> {
    pub ip: IpAddr,
    pub address: &'a mut AddressState,
    pub context: &'a Context,
    pub effects: Vec<Effect>,
}

impl AddressState {
    pub fn new(ip: IpAddr, desired: Desired, context: &Context) -> Self {
        let seen = Observation::new(Owner::by_reports(ip, Cause::New, context), context.now);
        let highest_term = context.membership.highest_term(ip);
        AddressState { desired, ownership: Ownership::Standby(seen), highest_term, watched: None }
    }

    /// Another node may have taken it while no agent ran here, so the link is asked at once.
    pub fn adopted(link: LinkIndex, expires: bool, now: Moment) -> Self {
        let hold = Hold::new(link, 0, Cause::Adopted, Holders::One, expires);
        let ownership = Ownership::Active { hold, announcer: Announcer::Query { at: now } };
        AddressState { desired: Desired::Adopted { link, expires }, ownership, highest_term: 0, watched: None }
    }

    pub fn rules(&self) -> Option<&Rules> {
        if let Desired::Wanted(rules) | Desired::Saved(rules) = &self.desired { Some(rules) } else { None }
    }

    pub(super) fn is_saved(&self) -> bool {
        matches!(self.desired, Desired::Saved(_))
    }

    /// Its link and whether it expires, if this node holds it.
    pub fn binding(&self) -> Option<(LinkIndex, bool)> {
        self.ownership.hold().map(|hold| (hold.link, hold.expires))
    }

    /// The link of an address that is in the kernel.
    pub fn bound_on(&self) -> Option<LinkIndex> {
        self.ownership.active().map(|hold| hold.link)
    }

    pub fn claim(&self, context: &Context) -> Option<Claim> {
        self.ownership.claim(context)
    }

    /// The link on which this node holds the address, or would.
    pub fn link(&self, ip: IpAddr, context: &Context) -> Option<LinkIndex> {
        match (self.ownership.hold(), &self.desired) {
            (Some(Hold { link, .. }), _) | (None, Desired::Adopted { link, .. }) => Some(*link),
            (None, Desired::Wanted(rules) | Desired::Saved(rules)) => {
                context.link_for(ip, rules).map(|link| link.index)
            }
            (None, Desired::Refused(_)) => None,
        }
    }

    /// A probe whose next request waits in the pacer.
    pub fn queued_probe(&self) -> Option<&Probe> {
        self.ownership.probe().filter(|probe| probe.is_in_pacer())
    }

    /// The term under which this node holds the address, or 0.
    pub fn own_term(&self) -> u32 {
        match (self.ownership.hold(), self.owner()) {
            (Some(hold), _) => hold.claimed_term(),
            (_, Some(Owner::Ourselves { term, taken_while_cut_off: false, .. })) => term,
            _ => 0,
        }
    }

    /// The peer that holds the address.
    pub fn holder(&self) -> Option<PeerId> {
        self.owner()?.holder()
    }

    /// The peer that holds the address, or held it last.
    pub fn last_holder(&self) -> Option<PeerId> {
        self.owner()?.last_holder()
    }

    pub fn watched(&self) -> Option<PeerLink> {
        self.watched
    }

    pub(super) fn owner(&self) -> Option<Owner> {
        self.ownership.observation().map(|seen| seen.owner)
    }
}

impl Transition<'_> {
    pub fn act(&mut self, action: Action) {
        self.effects.push(Effect::Act(action));
    }

    pub fn note_term(&mut self, term: u32) {
        self.address.highest_term = self.address.highest_term.max(term);
    }

    /// Standby or Probing to Standby, with news of the owner.
    pub fn observe(&mut self, owner: Owner) {
        if let Some(seen) = self.address.ownership.observation() {
            self.address.ownership = Ownership::Standby(seen.then(owner, self.context.now));
        }
    }

    /// Probing to Standby.
    pub fn stop_probing(&mut self) {
        if let Ownership::Probing(seen, _) = self.address.ownership {
            self.address.ownership = Ownership::Standby(seen);
        }
    }

    /// Any holding state to Standby. The address is removed from the kernel.
    pub fn release(&mut self) {
        if self.address.ownership.hold().is_some() {
            self.act(Action::Unbind(self.ip));
            let owner = Owner::by_reports(self.ip, Cause::New, self.context);
            self.address.ownership = Ownership::Standby(Observation::new(owner, self.context.now));
        }
    }

    /// Any state to Standby, neither holding the address nor standing by for it.
    pub fn withdraw(&mut self) {
        self.release();
        self.stop_probing();
        self.watch(None);
        if let Some(Owner::Ourselves { .. }) = self.address.owner() {
            self.observe(Owner::by_reports(self.ip, Cause::New, self.context));
        }
    }

    pub fn watch(&mut self, holder: Option<PeerLink>) {
        let before = std::mem::replace(&mut self.address.watched, holder);
        if before != holder {
            self.effects.extend(before.map(Effect::Unwatch).into_iter().chain(holder.map(Effect::Watch)));
        }
    }

    pub fn probe(&mut self) -> Option<&mut Probe> {
        if let Ownership::Probing(_, probe) = &mut self.address.ownership { Some(probe) } else { None }
    }
}
