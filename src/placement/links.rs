//! Takes in what becomes of this node's links, and of the peers on them.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Action, Notice, Placement,
    holding::ANNOUNCE,
    liveness::{Finding, WatchKey},
    reporting::News,
    slot::{Phase, Script, Slot},
};
use crate::model::{
    Name,
    network::{Link, LinkIndex, Network},
};

/// How long DHCP or a network manager may take between removing a link's address and adding it again.
const RECONFIGURATION: Duration = Duration::from_secs(5);

impl Placement {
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
            |network: &Network| network.links.iter().flat_map(|link| link.addresses.clone()).collect::<BTreeSet<_>>();
        if own_addresses(&before) != own_addresses(&self.network) || self.profile.links.is_empty() {
            self.sweep.start();
        }
    }

    pub(super) fn act_on_findings(&mut self) {
        for finding in std::mem::take(&mut self.liveness.findings) {
            if !matches!(finding, Finding::Send(..) | Finding::Died(_) | Finding::Revived(_)) {
                self.reporting.note(News::Pressing);
            }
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

    /// Pods' links come and go all day, and are no one else's concern. Returns whether anything changed.
    pub(super) fn publish_links(&mut self) -> bool {
        let links = self.network.candidates(|name| self.pool_links.contains(name));
        let is_news =
            |link: &Link, port| !self.profile.links.iter().any(|old| old.index == link.index && old.is_called(port));
        for link in &links {
            for port in link.ports.iter().filter(|port| is_news(link, port)) {
                self.actions.push_back(Action::Notice(Notice::Port { port: port.clone(), master: link.name.clone() }));
            }
        }
        let changed = self.profile.links != links;
        if changed {
            self.profile.links = links;
            self.liveness.forget_routes(None);
            self.reporting.note(News::Pressing);
            self.sweep.start();
        }
        changed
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

    fn notify(&mut self, (link, id): WatchKey, notice: impl FnOnce(Name, Name) -> Notice) {
        if let (Some(peer), Some(link)) = (self.peers.get(id), self.network.link(link)) {
            self.actions.push_back(Action::Notice(notice(peer.name.clone(), link.name.clone())));
        }
    }
}
