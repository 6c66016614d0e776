//! What a holder does when someone else claims its address.

use std::{net::IpAddr, time::Duration};

use super::{
    Action, Placement,
    holding::ANNOUNCE,
    pacer::{Errand, Urgency},
    peers::PeerId,
    reporting::News,
    slot::{Binding, Hold, Known, Phase, Script, Slot},
};
use crate::model::{frame::Claim, mac::Mac};

/// The least time between two defences against a stranger. Each claim is still followed by one.
const DEFENCE_GAP: Duration = Duration::from_secs(2);
const RIVAL_CHECK: Duration = Duration::from_millis(200);
/// A peer's kernel that answers this often, with no word from its agent, has no agent that could yield.
const SILENT_RIVAL: u8 = 3;

/// The other party.
#[derive(Clone, Copy)]
pub struct Rival {
    pub mac: Mac,
    pub peer: Option<PeerId>,
}

impl Placement {
    /// Another agent says that it holds the address. One of us yields, and the other announces last.
    pub(super) fn contest(&mut self, address: IpAddr, slot: &mut Slot, rival: Rival, claim: Claim) {
        let Phase::Holding(hold) = &mut slot.phase else { return };
        // While we would know of any new peer, an unknown sender is a stranger whatever it says.
        if rival.peer.is_none() && self.peers.in_touch(self.now) {
            return self.defend(address, hold, rival.mac);
        }
        slot.term = slot.term.max(claim.term);
        // Our own successor wins even while its claims are weak, or it would take the standing offer again and again.
        let is_successor = hold.offer().is_some_and(|offer| Some(offer.to) == rival.peer) && claim.term > hold.term;
        if is_successor || hold.binding == Binding::Failed || self.loses_to(hold, rival, claim) {
            return self.yield_to(address, slot, rival, claim.term);
        }
        // Onlookers go by the term, so the winner's must be the higher.
        if hold.term <= claim.term {
            hold.term = claim.term.saturating_add(1);
            slot.term = slot.term.max(hold.term);
            self.reporting.note(News::Pressing);
        }
        self.announce_again(hold);
    }

    /// Someone answers for the address or announces it, with no agent's tag.
    ///
    /// A peer's kernel does so just before its agent speaks. It may also have no agent, or the fabric strips tags.
    pub(super) fn contest_untagged(&mut self, address: IpAddr, slot: &mut Slot, rival: Rival) {
        let Phase::Holding(hold) = &mut slot.phase else { return };
        if hold.unproven && rival.peer.is_none() {
            return self.yield_to(address, slot, rival, 0);
        }
        let Some(id) = rival.peer else { return self.defend(address, hold, rival.mac) };
        if self.liveness.dead_since((hold.link, id)).is_some() {
            return;
        }
        let claim = self.peers.get(id).and_then(|peer| peer.claim(address));
        let is_successor = hold.offer().is_some_and(|offer| offer.to == id);
        let answers = hold.rare().silent_rival.saturating_add(1);
        hold.rare().silent_rival = answers;
        match claim {
            Some(claim) if is_successor || answers >= SILENT_RIVAL => self.yield_to(address, slot, rival, claim.term),
            None if answers >= SILENT_RIVAL => self.defend(address, hold, rival.mac),
            // The likely loser checks sooner, so that it is the first to give up.
            _ if claim.is_some_and(|claim| self.loses_to(hold, rival, claim)) => {
                hold.play(Script::Claim, self.now + RIVAL_CHECK / 4)
            }
            _ => hold.play(Script::Claim, self.now + RIVAL_CHECK),
        }
    }

    /// A report can be stale, so it is only a reason to ask on the wire, where there is one.
    pub(super) fn contest_report(&mut self, address: IpAddr, slot: &mut Slot, id: PeerId, claim: Claim) {
        let Phase::Holding(hold) = &mut slot.phase else { return };
        if hold.every_node {
            return;
        }
        if self.wire_on(hold.link).is_some() {
            // A claim older than ours is settled by its own holder, once that reads our report.
            if claim.term >= hold.term || hold.script == Script::Done {
                hold.play(Script::Claim, self.now);
            }
        } else if self.peers.get(id).is_some_and(|peer| !self.peers.agent_is_gone(peer)) {
            let mac = self.network.link(hold.link).and_then(|link| link.mac).unwrap_or_default();
            self.contest(address, slot, Rival { mac, peer: Some(id) }, claim);
        }
    }

    pub(super) fn announce_again(&mut self, hold: &mut Hold) {
        hold.rare().silent_rival = 0;
        hold.play(ANNOUNCE, self.now);
    }

    /// A node that hears others beats one that did not; then the later acquisition wins.
    fn loses_to(&self, hold: &Hold, rival: Rival, claim: Claim) -> bool {
        let own_mac = self.network.link(hold.link).and_then(|link| link.mac).unwrap_or_default();
        let rival_name = rival.peer.and_then(|id| self.peers.get(id)).map(|peer| &peer.name);
        let ours = (!self.liveness.is_cut_off(hold.link), hold.term, own_mac, Some(&self.config.node));
        (!claim.cut_off, claim.term, rival.mac, rival_name) > ours
    }

    fn yield_to(&mut self, address: IpAddr, slot: &mut Slot, rival: Rival, term: u32) {
        // Our kernel may have answered clients since the winner last announced. A successor repeats itself anyway.
        if slot.hold().is_some_and(|hold| hold.offer().is_none()) {
            self.enqueue(address, &mut slot.queued, Errand::Yielded, Urgency::Move);
            self.actions.push_back(Action::Conflict { address, mac: rival.mac });
        }
        self.release(address, slot);
        if let Phase::Away(away) = &mut slot.phase {
            away.learn(rival.peer.map_or(Known::Stranger(rival.mac), |id| Known::Peer { id, term }), self.now);
        }
    }

    fn defend(&mut self, address: IpAddr, hold: &mut Hold, mac: Mac) {
        let rare = hold.rare();
        if rare.stranger.is_none() {
            self.actions.push_back(Action::Conflict { address, mac });
        }
        // The first is kept, so that a flood from many MACs is one piece of news.
        rare.stranger = Some((rare.stranger.map_or(mac, |(first, _)| first), self.now));
        let pending = hold.script == Script::Announce(1);
        if !pending {
            let at = hold.rare().next_defence.max(self.now);
            hold.rare().next_defence = at + DEFENCE_GAP;
            hold.play(Script::Announce(1), at);
        }
    }
}
