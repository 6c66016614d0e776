//! Turns queued errands into frames, and surveys addresses for the allocator.

use std::net::IpAddr;

use super::{
    Action, Placement,
    pacer::{Errand, Urgency},
    slot::{Binding, Hold, Phase, Probe, ProbeKind},
};
use crate::model::{
    Name,
    frame::{Body, Claim, Frame, Tag},
    mac::Mac,
    network::{LinkIndex, choose_link},
};

impl Placement {
    pub(super) fn enqueue(&mut self, address: IpAddr, queued: &mut u16, errand: Errand, urgency: Urgency) {
        if *queued & errand.bit(urgency) == 0 {
            *queued |= errand.bit(urgency);
            self.pacer.push(address, errand, urgency);
        }
    }

    pub(super) fn speak(&mut self) {
        while let Some((address, errand, urgency)) = self.pacer.pop(self.now) {
            if let Some(slot) = self.slots.get_mut(&address) {
                slot.queued &= !errand.bit(urgency);
            }
            let question = Body::Request { source: None, target: address };
            let hold =
                self.slots.get(&address).and_then(|slot| slot.hold()).filter(|hold| hold.binding == Binding::Bound);
            let claim = hold.filter(|hold| !hold.every_node).map(|hold| Tag::Claim(self.claim(hold)));
            let (link, body, tag) = match errand {
                Errand::Announce => (hold.map(|hold| hold.link), Body::Announcement { address }, claim),
                Errand::Claim => (hold.map(|hold| hold.link), question, claim),
                Errand::Yielded => (self.link_of(address), question, Some(Tag::Yielded)),
                Errand::Probe => (self.count_probe(address), question, Some(Tag::Agent)),
                Errand::Survey => (self.count_survey(address), question, None),
            };
            if let Some(link) = link {
                self.pacer.charge(body.cost(), self.now);
                self.send(link, Mac::BROADCAST, body, tag);
            }
        }
    }

    /// Not paced. Checks on peers and answers are few, and must neither wait for announcements nor hold them up.
    pub(super) fn send(&mut self, link: LinkIndex, to: Mac, body: Body, tag: Option<Tag>) {
        if let Some(from) = self.wire_on(link) {
            self.actions.push_back(Action::Send(link, Frame { from, to, body, tag }));
        }
    }

    /// Our MAC on `link`, if we can speak there.
    pub(super) fn wire_on(&self, link: LinkIndex) -> Option<Mac> {
        self.network.link(link).filter(|link| link.carrier && !self.config.passive)?.mac
    }

    pub(super) fn claim(&self, hold: &Hold) -> Claim {
        Claim { term: hold.term, cut_off: self.liveness.is_cut_off(hold.link) }
    }

    pub(super) fn survey(&mut self, address: IpAddr, interfaces: &[Name]) {
        let links = self.network.candidates(|name| interfaces.contains(name));
        let link = choose_link(&links, address, interfaces).map(|link| link.index);
        match (self.network.owner_of(address), link.filter(|link| self.wire_on(*link).is_some())) {
            (None, Some(link)) => {
                let probe = Probe::new(link, ProbeKind::Fresh, self.now);
                if self.surveys.insert(address, probe).is_none_or(|earlier| earlier.due.is_some()) {
                    self.pacer.push(address, Errand::Survey, Urgency::NewProbe);
                }
            }
            (owner, _) => self
                .actions
                .push_back(Action::Surveyed { address, answered: owner.map(|link| link.mac.unwrap_or_default()) }),
        }
    }

    pub(super) fn advance_survey(&mut self, address: IpAddr) {
        // One fewer than before a bind, since that follows.
        let needed = self.probes_needed(ProbeKind::Fresh) - 1;
        let Some(probe) = self.surveys.get_mut(&address).filter(|probe| probe.due.is_some_and(|due| due <= self.now))
        else {
            return;
        };
        if probe.sent < needed {
            probe.due = None;
            self.pacer.push(address, Errand::Survey, Urgency::NewProbe);
        } else {
            self.surveys.remove(&address);
            self.actions.push_back(Action::Surveyed { address, answered: None });
        }
    }

    pub(super) fn survey_answered(&mut self, link: LinkIndex, address: IpAddr, mac: Mac) {
        if self.surveys.get(&address).is_some_and(|probe| probe.link == link) {
            self.surveys.remove(&address);
            self.actions.push_back(Action::Surveyed { address, answered: Some(mac) });
        }
    }

    /// The wait for an answer starts when the question leaves, not when it was queued.
    fn count_probe(&mut self, address: IpAddr) -> Option<LinkIndex> {
        let mut link = None;
        self.with_slot(address, |this, slot| {
            if let Phase::Away(away) = &mut slot.phase
                && let Some(probe) = away.probe.as_mut().filter(|probe| probe.due.is_none())
            {
                probe.sent += 1;
                probe.began = probe.began.min(this.now);
                probe.witnessed |= this.liveness.witnessed_since(probe.link, probe.began);
                probe.due = Some(this.now + this.timing.probe_gap(probe.kind));
                link = Some(probe.link);
            }
        });
        link
    }

    fn count_survey(&mut self, address: IpAddr) -> Option<LinkIndex> {
        let probe = self.surveys.get_mut(&address).filter(|probe| probe.due.is_none())?;
        let due = self.now + self.timing.probe_gap(probe.kind);
        (probe.sent, probe.due) = (probe.sent + 1, Some(due));
        self.timers.insert((due, address));
        Some(probe.link)
    }
}
