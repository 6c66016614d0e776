//! What a frame from the link tells us.

use std::net::IpAddr;

use super::{
    Placement,
    conflict::Rival,
    liveness::Answered,
    slot::{Away, Binding, Known, Phase, Wish},
};
use crate::model::{
    frame::{Body, Claim, Frame, Tag},
    mac::Mac,
    network::{LinkIndex, choose_link},
};

impl Placement {
    pub(super) fn heard(&mut self, link: LinkIndex, frame: Frame) {
        // A second interface of ours on the same link hears us, and answers for our addresses.
        if !frame.from.is_unicast() || self.network.links.iter().any(|own| own.mac == Some(frame.from)) {
            return;
        }
        let Some(own_mac) = self.wire_on(link) else { return };
        let sender = Rival { mac: frame.from, peer: self.peers.with_mac(frame.from) };
        self.note_sign_of_life(link, sender, frame, frame.to == own_mac);

        match (frame.body, frame.tag) {
            (Body::Echo { .. } | Body::EchoReply, _) => {}
            (Body::Request { target: address, .. }, Some(Tag::Claim(claim))) => {
                self.claimed(link, address, sender, claim, false)
            }
            (Body::Reply { address, .. } | Body::Announcement { address }, Some(Tag::Claim(claim))) => {
                self.claimed(link, address, sender, claim, true)
            }
            (Body::Reply { address, .. } | Body::Announcement { address }, _) => self.asserted(link, address, sender),
            (Body::Request { target, .. }, Some(Tag::Yielded)) if sender.peer.is_some() => self.yielded(link, target),
            (Body::Request { source, target }, Some(Tag::Agent))
                if sender.peer.is_some() || !self.peers.in_touch(self.now) =>
            {
                self.answer(link, sender.mac, source, target);
            }
            // A question's source goes into the cache of whoever is asked.
            (Body::Request { source: Some(source), .. }, None) if self.binding(source).is_some() => {
                self.asserted(link, source, sender)
            }
            (Body::Request { .. }, _) => {}
        }
    }

    /// Only an answer to us is a witness: it shows that frames pass both ways.
    fn note_sign_of_life(&mut self, link: LinkIndex, sender: Rival, frame: Frame, to_us: bool) {
        let now = self.now;
        if to_us && matches!(frame.body, Body::EchoReply | Body::Reply { .. }) {
            self.liveness.witness(link, now);
        }
        let Some((id, peer)) = sender.peer.and_then(|id| Some((id, self.peers.get_mut(id)?))) else {
            if let Body::Request { source: Some(source), .. } = frame.body {
                self.liveness.remember_neighbour(link, sender.mac, source);
            }
            return;
        };
        if frame.tag.is_some() && std::mem::take(&mut peer.lapsed) {
            self.sweep.start();
        }
        let key = (link, id);
        match (frame.body, frame.tag) {
            (Body::EchoReply, _) if to_us => self.liveness.echo_reply(key, now),
            (Body::Reply { .. }, tag) if to_us => {
                let renews_lease = self.liveness.dead_since(key).is_some_and(|died| peer.renewed_since(died));
                self.liveness.answer(
                    key,
                    if tag.is_some() { Answered::Agent } else { Answered::Kernel },
                    renews_lease,
                    now,
                );
            }
            // Otherwise we would yield to a "dead" peer and take the address straight back.
            (_, Some(Tag::Claim(Claim { cut_off: false, .. }))) if self.liveness.dead_since(key).is_some() => {
                self.liveness.alive(key, now)
            }
            _ => {}
        }
    }

    /// An agent claims `address`. It is `firm` unless the sender is only checking for rivals.
    fn claimed(&mut self, link: LinkIndex, address: IpAddr, sender: Rival, claim: Claim, firm: bool) {
        self.overheard(link, address, sender);
        if self.link_of(address) != Some(link) {
            return;
        }
        self.with_slot(address, |this, slot| match (&mut slot.phase, sender.peer) {
            (Phase::Holding(hold), _) if hold.every_node => {}
            (Phase::Holding(_), _) => this.contest(address, slot, sender, claim),
            (Phase::Away(away), Some(id)) => {
                slot.term = slot.term.max(claim.term);
                let other_is_alive = matches!(away.known, Known::Peer { id: other, .. } if other != id && this.liveness.dead_since((link, other)).is_none());
                if away.probe.is_some() || !other_is_alive || (firm && !claim.cut_off) {
                    away.learn(Known::Peer { id, term: claim.term }, this.now);
                }
            }
            (Phase::Away(away), None) => note_answer(away, sender.mac),
        });
    }

    /// Something that is not an agent says that it has `address`.
    fn asserted(&mut self, link: LinkIndex, address: IpAddr, sender: Rival) {
        self.overheard(link, address, sender);
        let Some(slot) = self.slots.get(&address) else { return };
        let concerns_us = match &slot.phase {
            Phase::Holding(hold) => hold.link == link && !hold.every_node,
            Phase::Away(away) => away.probe.as_ref().is_some_and(|probe| probe.link == link),
        };
        // Some fabrics answer for dead hosts.
        if !concerns_us || sender.peer.is_some_and(|id| self.liveness.dead_since((link, id)).is_some()) {
            return;
        }
        self.with_slot(address, |this, slot| match &mut slot.phase {
            Phase::Holding(_) => this.contest_untagged(address, slot, sender),
            Phase::Away(away) => note_answer(away, sender.mac),
        });
    }

    fn overheard(&mut self, link: LinkIndex, address: IpAddr, sender: Rival) {
        self.survey_answered(link, address, sender.mac);
        if let Some(id) = sender.peer {
            self.sentinel_answered((link, id), address);
        }
    }

    fn yielded(&mut self, link: LinkIndex, address: IpAddr) {
        self.with_slot(address, |this, slot| {
            if let Phase::Holding(hold) = &mut slot.phase
                && hold.link == link
            {
                this.announce_again(hold);
            }
        });
    }

    /// Adds our word to the kernel's: that an agent runs here, and under what term it holds the address.
    fn answer(&mut self, link: LinkIndex, requester: Mac, source: Option<IpAddr>, address: IpAddr) {
        let hold = self.slots.get(&address).and_then(|slot| slot.hold());
        let tag = match hold.filter(|hold| hold.link == link && hold.binding != Binding::Failed && !hold.every_node) {
            Some(hold) => Tag::Claim(self.claim(hold)),
            None if self.network.link(link).is_some_and(|own| own.owns(address)) => Tag::Agent,
            None => return,
        };
        self.send(link, requester, Body::Reply { address, requester: source }, Some(tag));
    }

    /// The link on which this node holds `address`, or would.
    pub(super) fn link_of(&self, address: IpAddr) -> Option<LinkIndex> {
        let slot = self.slots.get(&address)?;
        match (slot.hold(), &slot.wish) {
            (Some(hold), _) => Some(hold.link),
            (None, Wish::Adopted { link, .. }) => Some(*link),
            (None, Wish::Claimed(rules)) => {
                choose_link(&self.profile.links, address, &rules.interfaces).map(|link| link.index)
            }
            (None, Wish::Refused(_)) => None,
        }
    }
}

fn note_answer(away: &mut Away, mac: Mac) {
    if let Some(probe) = &mut away.probe {
        probe.answered.get_or_insert(mac);
    }
}
