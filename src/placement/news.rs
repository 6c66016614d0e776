//! Takes in what the API server, the kernel and the liveness checks have to tell.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::{
    Action, Notice, Placement,
    holding::ANNOUNCE,
    liveness::{Finding, WatchKey},
    peers::PeerId,
    slot::{Away, Binding, Hold, Known, Phase, Script, Slot, Wish},
};
use crate::model::{
    Name,
    network::{Link, LinkIndex, Network},
    node::Node,
    report::Report,
    rules::Rules,
    state::{Cause, State},
};

/// How long nodes that start together wait for each other, so that the first does not take everything.
const GATHERING: Duration = Duration::from_secs(1);

/// How long DHCP or a network manager may take between removing a link's address and adding it again.
const RECONFIGURATION: Duration = Duration::from_secs(5);

impl Placement {
    pub(super) fn found(&mut self, address: IpAddr, link: LinkIndex, expires: bool) {
        if self.slots.contains_key(&address) {
            return;
        }
        let mut hold = Hold { expires, ..Hold::new(link, 0, Cause::Adopted, Binding::Bound, self.now) };
        hold.play(Script::Claim, self.now);
        self.held += 1;
        self.slots.insert(address, Box::new(Slot::new(Wish::Adopted { link, expires }, Phase::Holding(hold))));
        self.with_slot(address, |_, _| {});
    }

    pub(super) fn wanted(&mut self, address: IpAddr, rules: Result<Rules, State>) {
        let new_links: Vec<Name> = rules
            .iter()
            .flat_map(|rules| &rules.interfaces)
            .filter(|name| !self.pool_links.contains(*name))
            .cloned()
            .collect();
        if !new_links.is_empty() {
            self.pool_links.extend(new_links);
            self.publish_links();
        }
        let wish = rules.map_or_else(Wish::Refused, |rules| Wish::Claimed(self.rules.share(rules)));
        if self.slots.get(&address).is_some_and(|slot| slot.wish == wish) {
            return;
        }
        if !self.slots.contains_key(&address) {
            let away = Away::new(self.known_from_reports(address, Cause::New), self.now);
            self.slots.insert(address, Box::new(Slot::new(wish.clone(), Phase::Away(away))));
        }
        self.with_slot(address, |this, slot| {
            slot.term = slot.term.max(this.peers.highest_term(address));
            // Our last report did not have it, so we took it after all that is on record.
            if let Phase::Holding(hold @ Hold { term: 0, .. }) = &mut slot.phase {
                hold.term = slot.term.saturating_add(1);
                slot.term = hold.term;
            }
            // What kept it from every node may be gone only now, and the first in rank must get its turn.
            if let Phase::Away(away @ Away { known: Known::Nobody(_), probe: None, .. }) = &mut slot.phase {
                away.known_at = this.now;
            }
            slot.wish = wish;
        });
    }

    pub(super) fn unwanted(&mut self, address: IpAddr) {
        let Some(mut slot) = self.slots.remove(&address) else { return };
        self.step_aside(address, &mut slot);
        self.report_changed |= slot.published;
        let was_held = slot.status.is_some_and(|status| status.state.is_held());
        self.actions.push_back(Action::Changed { address, status: None, was_held, published: false });
        if self.slots.is_empty() {
            self.liveness.retain(|_| false);
        }
    }

    pub(super) fn synced(&mut self) {
        if !self.all_have_reported() {
            self.settled_at = self.now + GATHERING;
        }
    }

    pub(super) fn node_changed(&mut self, name: Name, node: Option<Arc<Node>>) {
        if let Some(peer) = self.peers.id_of(&name).and_then(|id| self.peers.get_mut(id)) {
            peer.node = node.clone();
        } else if name == self.config.node && node.as_ref().and_then(|node| node.hindrance) != self.last_resort {
            self.last_resort = None;
        }
        match node {
            Some(node) => self.nodes.insert(name, node),
            None => self.nodes.remove(&name),
        };
        self.sweep.start();
    }

    pub(super) fn heartbeat(&mut self, name: &Name, patience: Duration) {
        let own = *name == self.config.node;
        if if own { self.peers.own_renewal_seen(self.now) } else { self.peers.renewed(name, patience, self.now) } {
            self.sweep.start();
        }
    }

    pub(super) fn moves_requested(&mut self, moves: Vec<(IpAddr, Name)>) {
        let moves = moves.into_iter().collect();
        if self.moves != moves {
            self.moves = moves;
            self.sweep.start();
        }
    }

    pub(super) fn proxy_health(&mut self, healthy: bool) {
        if std::mem::replace(&mut self.profile.proxy_healthy, healthy) != healthy {
            self.report_changed = true;
            self.sweep.start();
        }
    }

    pub(super) fn report_arrived(&mut self, name: &Name, report: Option<Arc<Report>>) {
        match report {
            Some(report) if *name == self.config.node => self.recall(&report),
            Some(report) => self.peer_reported(name, report),
            // Someone deleted ours.
            None if *name == self.config.node => self.report_changed = true,
            None => {
                if let Some(gone) = self.peers.remove(name) {
                    self.liveness.retain(|(_, id)| id != gone);
                    self.sweep.start();
                }
            }
        }
    }

    pub(super) fn network_changed(&mut self, network: Network) {
        let before = std::mem::replace(&mut self.network, network);
        for old in before.links.iter().filter(|old| old.carrier) {
            match self.network.link(old.index).filter(|link| link.carrier) {
                None => self.link_went(old.index),
                Some(link) if link.mac != old.mac => self.play_on(old.index, ANNOUNCE),
                Some(_) => {}
            }
        }
        if self.publish_links() && !before.links.is_empty() {
            self.links_settled_at = self.now + RECONFIGURATION;
        }
        let came = |link: &&Link| {
            link.carrier && link.mac.is_some() && !before.link(link.index).is_some_and(|old| old.carrier)
        };
        if !before.links.is_empty() && self.peers.iter().len() > 0 && !self.config.passive {
            for link in self.profile.links.iter().filter(came) {
                self.liveness.link_came(link.index, self.now);
            }
        }
        // A foreign copy of an address may have come or gone on any link.
        let own_addresses =
            |network: &Network| network.links.iter().flat_map(|link| link.addresses.clone()).collect::<Vec<_>>();
        if own_addresses(&before) != own_addresses(&self.network) || self.profile.links.is_empty() {
            self.sweep.start();
        }
    }

    pub(super) fn act_on_findings(&mut self) {
        for finding in std::mem::take(&mut self.liveness.findings) {
            let changes_report = !matches!(finding, Finding::Send(..) | Finding::Died(_) | Finding::Revived(_));
            self.report_changed |= changes_report;
            match finding {
                Finding::Send(link, frame) => self.send(link, frame.to, frame.body, frame.tag),
                Finding::Died(key) => {
                    self.notify(key, |peer, link| Notice::PeerLost { peer, link });
                    self.with_slots(|slot| slot.away().is_some_and(|away| away.known.peer() == Some(key.1)), |_, _| {});
                    self.sweep.start();
                }
                Finding::Revived(key) => {
                    self.notify(key, |peer, link| Notice::PeerBack { peer, link });
                    self.reunited(key.0);
                }
                Finding::Returned(link) => self.reunited(link),
                Finding::EchoBlocked(key) if self.liveness.echo_blocked().count() == 1 => {
                    self.notify(key, |peer, link| Notice::EchoBlocked { peer, link });
                }
                Finding::CutOff(link) => {
                    let notice = self.network.link(link).map(|link| Notice::CutOff { link: link.name.clone() });
                    self.actions.extend(notice.map(Action::Notice));
                }
                Finding::EchoBlocked(_) | Finding::EchoWorks | Finding::Recovered => {}
            }
        }
    }

    /// While we could not hear each other, either side may have taken what the other holds.
    fn reunited(&mut self, link: LinkIndex) {
        self.play_on(link, Script::Claim);
        self.sweep.start();
    }

    fn play_on(&mut self, link: LinkIndex, script: Script) {
        self.with_slots(
            |slot| slot.hold().is_some_and(|hold| hold.link == link),
            |this, slot| {
                if let Phase::Holding(hold) = &mut slot.phase {
                    hold.play(script, this.now);
                }
            },
        );
    }

    /// The link may be back before the next review, which must then announce and watch afresh.
    fn link_went(&mut self, link: LinkIndex) {
        let watched_there =
            |slot: &Slot| slot.away().and_then(|away| away.standing_by).is_some_and(|key| key.0 == link);
        self.with_slots(watched_there, |this, slot| {
            if let Phase::Away(away) = &mut slot.phase {
                this.stand_by(&mut away.standing_by, None);
            }
        });
        self.play_on(link, Script::Claim);
        self.liveness.link_went(link);
    }

    /// Pods' links come and go all day, and are no one else's concern. Returns whether anything changed.
    fn publish_links(&mut self) -> bool {
        let could_serve = |link: &&Link| {
            let routed = !link.addresses.is_empty() || link.default_v4 || link.default_v6;
            link.named || self.pool_links.contains(&link.name) || (routed && !link.loopback)
        };
        let links: Vec<Link> = self.network.links.iter().filter(could_serve).cloned().collect();
        let changed = self.profile.links != links;
        if changed {
            self.profile.links = links;
            self.liveness.forget_routes(None);
            self.report_changed = true;
            self.sweep.start();
        }
        changed
    }

    fn notify(&mut self, (link, id): WatchKey, notice: impl FnOnce(Name, Name) -> Notice) {
        if let (Some(peer), Some(link)) = (self.peers.get(id), self.network.link(link)) {
            self.actions.push_back(Action::Notice(notice(peer.name.clone(), link.name.clone())));
        }
    }

    fn all_have_reported(&self) -> bool {
        self.nodes.keys().all(|name| *name == self.config.node || self.peers.id_of(name).is_some())
    }

    /// Our own report from before a restart has the terms and ages of what we adopted.
    fn recall(&mut self, report: &Report) {
        for entry in report.entries().filter(|entry| entry.status.state.is_held()) {
            if self.slots.get(&entry.address).is_some_and(|slot| matches!(slot.wish, Wish::Adopted { .. })) {
                self.with_slot(entry.address, |_, slot| {
                    slot.term = slot.term.max(entry.term);
                    if let Phase::Holding(hold @ Hold { cause: Cause::Adopted, .. }) = &mut slot.phase {
                        let cause = entry.status.cause.filter(|_| entry.status.state == State::Held);
                        (hold.term, hold.cause, slot.since) =
                            (hold.term.max(entry.term), cause.unwrap_or(hold.cause), entry.since);
                    }
                });
            }
        }
    }

    fn peer_reported(&mut self, name: &Name, report: Arc<Report>) {
        let is_new = self.peers.id_of(name).is_none();
        let (id, old) = self.peers.set_report(name, report.clone(), self.now);
        if is_new && let Some(peer) = self.peers.get_mut(id) {
            peer.node = self.nodes.get(name).cloned();
        }
        if self.now < self.settled_at && self.all_have_reported() {
            self.settled_at = self.now;
        }
        if is_new || old.profile != report.profile {
            self.liveness.forget_routes(Some(id));
            self.sweep.start();
        }
        for address in old.differences(&report) {
            let link = self.link_of(address);
            let dropped_under = old.holding(address).map(|entry| entry.term);
            self.with_slot(address, |this, slot| this.reported(address, slot, (link, id), dropped_under));
        }
    }

    /// A peer's report has changed for `address`. `before` is the term that it used to hold it under.
    fn reported(
        &mut self,
        address: IpAddr,
        slot: &mut Slot,
        (link, id): (Option<LinkIndex>, PeerId),
        before: Option<u32>,
    ) {
        let claim = self.peers.get(id).and_then(|peer| peer.claim(address));
        slot.term = slot.term.max(claim.map_or(0, |claim| claim.term));
        let is_dead = |id| link.is_some_and(|link| self.liveness.dead_since((link, id)).is_some());
        match (&mut slot.phase, claim) {
            (Phase::Holding(_), Some(claim)) => self.contest_report(address, slot, id, claim),
            (Phase::Holding(_), None) => {}
            (Phase::Away(away), Some(claim)) => {
                let convinces = match away.known {
                    Known::Peer { id: holder, term } if holder == id => claim.term > term,
                    Known::Peer { id: holder, term } => {
                        !is_dead(id) && (is_dead(holder) || (claim.term > term && !claim.cut_off))
                    }
                    Known::Ourselves { .. } => false,
                    Known::Nobody(_) | Known::Lapsed(_) | Known::Stranger(_) => true,
                };
                if convinces {
                    away.learn(Known::Peer { id, term: claim.term }, self.now);
                }
            }
            // The wire may have told us of a later term than this report knows.
            (Phase::Away(away), None) => {
                if matches!(away.known, Known::Peer { id: holder, term } if holder == id && before.is_some_and(|before| before >= term))
                {
                    away.learn(self.known_from_reports(address, Cause::NodeLost), self.now);
                }
            }
        }
    }
}
