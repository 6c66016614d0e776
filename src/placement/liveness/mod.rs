//! Which peers are alive on which links, by asking their kernels.

mod reach;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::Bound,
};

use super::{
    peers::PeerId,
    time::{Moment, Timing},
};
use crate::model::{
    frame::Frame,
    mac::Mac,
    network::{Link, LinkIndex},
};
use reach::Reach;
pub use watch::Answered;
use watch::{Echo, Route, Step, Watch};

pub type WatchKey = (LinkIndex, PeerId);

#[derive(Debug)]
pub struct Liveness {
    timing: Timing,
    watches: BTreeMap<WatchKey, Watch>,
    timers: BTreeSet<(Moment, WatchKey)>,
    reach: BTreeMap<LinkIndex, Reach>,
    /// Peers that we do not stand by for are visited in turn, one each period, in case all their standbys died.
    round_at: Moment,
    round_cursor: WatchKey,
    pub findings: Vec<Finding>,
}

#[derive(Debug)]
pub enum Finding {
    Send(LinkIndex, Frame),
    Died(WatchKey),
    Revived(WatchKey),
    EchoBlocked(WatchKey),
    EchoWorks,
    CutOff(LinkIndex),
    /// We hear someone again, and have dropped our verdicts.
    Returned(LinkIndex),
    /// Our claims count in full again.
    Recovered,
}

impl Liveness {
    pub fn new(timing: Timing) -> Self {
        let (watches, timers, reach, round_at, round_cursor, findings) = Default::default();
        Liveness { timing, watches, timers, reach, round_at, round_cursor, findings }
    }

    /// Also starts to watch the peer, which is presumed alive until it fails to answer.
    pub fn is_dead(&mut self, ours: &Link, peer: PeerId, theirs: &Link) -> bool {
        let watch = self.watches.entry((ours.index, peer)).or_insert_with(|| {
            let mut watch = Watch::default();
            watch.presume_alive(Moment::default(), self.timing);
            watch
        });
        watch.route.get_or_insert_with(|| Route::between(ours, theirs));
        watch.dead_since.is_some()
    }

    pub fn dead_since(&self, key: WatchKey) -> Option<Moment> {
        self.watches.get(&key)?.dead_since
    }

    pub fn watches(&self, key: WatchKey) -> bool {
        self.watches.contains_key(&key)
    }

    pub fn can_judge(&self, key: WatchKey) -> bool {
        self.watches.get(&key).is_some_and(Watch::is_usable)
    }

    pub fn is_cut_off(&self, link: LinkIndex) -> bool {
        self.reach.get(&link).is_some_and(Reach::is_cut_off) && self.on_link(link).next().is_some()
    }

    pub fn witnessed_since(&self, link: LinkIndex, since: Moment) -> bool {
        self.reach.get(&link).and_then(|reach| reach.witnessed_at).is_some_and(|at| at >= since)
    }

    /// Asks whoever could show that frames pass, unless that was just done. Returns the ARP and NDP frames that it cost.
    pub fn call_for_witness(&mut self, link: &Link, now: Moment) -> u32 {
        let earlier = self.findings.len();
        if self.reach.entry(link.index).or_default().may_call(now) {
            self.seek_witness(link);
        }
        let cost = |finding: &Finding| if let Finding::Send(_, frame) = finding { frame.body.cost() } else { 0 };
        self.findings[earlier..].iter().map(cost).sum()
    }

    pub fn may_take_at(&self, link: LinkIndex) -> Moment {
        self.reach.get(&link).map_or(Moment::default(), Reach::may_take_at)
    }

    pub fn echo_blocked(&self) -> impl Iterator<Item = PeerId> {
        self.watches.iter().filter(|(_, watch)| watch.echo == Echo::Blocked).map(|((_, peer), _)| *peer)
    }

    pub fn dead(&self) -> impl Iterator<Item = PeerId> {
        self.watches.iter().filter(|(_, watch)| watch.dead_since.is_some()).map(|((_, peer), _)| *peer)
    }

    /// Returns how many addresses we now stand by for on that peer.
    pub fn stand_by(&mut self, key: WatchKey, change: i32, now: Moment) -> u32 {
        let counted = self.update(key, |watch, _| {
            watch.standbys = watch.standbys.saturating_add_signed(change);
            watch.due = watch.due.or((change > 0).then_some(now));
            watch.standbys
        });
        counted.unwrap_or(0)
    }

    /// Has routes worked out afresh, after links changed on this node or, if given, on one peer.
    pub fn forget_routes(&mut self, peer: Option<PeerId>) {
        for (_, watch) in self.watches.iter_mut().filter(|((_, id), _)| peer.is_none_or(|peer| peer == *id)) {
            watch.route = None;
        }
    }

    pub fn retain(&mut self, keep: impl Fn(WatchKey) -> bool) {
        self.watches.retain(|key, _| keep(*key));
        self.timers.retain(|(_, key)| keep(*key));
    }

    pub fn link_went(&mut self, link: LinkIndex) {
        self.retain(|(index, _)| index != link);
        self.reach.remove(&link);
    }

    /// A port may show carrier well before the switch forwards its frames.
    pub fn link_came(&mut self, link: LinkIndex, now: Moment) {
        self.reach.entry(link).or_default().doubt(now);
    }

    /// Claims that still wait to be sent must go out as weak as those before them.
    pub fn prolong_aftermath(&mut self, now: Moment) {
        self.reach.values_mut().for_each(|reach| reach.prolong_aftermath(now));
    }

    pub fn remember_neighbour(&mut self, link: LinkIndex, mac: Mac, address: IpAddr) {
        self.reach.entry(link).or_default().remember(mac, address);
    }

    pub fn remember_gateway(&mut self, link: LinkIndex, gateway: IpAddr) {
        self.reach.entry(link).or_default().pool_gateway = Some(gateway);
    }

    /// Someone answered us on `link`.
    pub fn witness(&mut self, link: LinkIndex, now: Moment) {
        if !self.reach.entry(link).or_default().witness(now) {
            return;
        }
        let on_link: Vec<WatchKey> = self.on_link(link).map(|(key, _)| *key).collect();
        for key in on_link {
            self.update(key, |watch, timing| {
                let was_dead = watch.dead_since.is_some();
                watch.presume_alive(now, timing);
                if was_dead {
                    (watch.due, watch.witness_from) = (Some(now), now);
                }
            });
        }
        self.findings.push(Finding::Returned(link));
    }

    pub fn echo_reply(&mut self, key: WatchKey, now: Moment) {
        if self.watches.get_mut(&key).map(|watch| std::mem::replace(&mut watch.echo, Echo::Works))
            == Some(Echo::Blocked)
        {
            self.findings.push(Finding::EchoWorks);
        }
        self.alive(key, now);
    }

    pub fn answer(&mut self, key: WatchKey, by: Answered, renews_lease: bool, now: Moment) {
        if self.watches.get_mut(&key).is_some_and(|watch| watch.note_answer(by, renews_lease)) {
            self.alive(key, now);
        }
    }

    pub fn alive(&mut self, key: WatchKey, now: Moment) {
        let was_dead = self.dead_since(key).is_some();
        self.update(key, |watch, timing| watch.presume_alive(now, timing));
        if was_dead {
            self.findings.push(Finding::Revived(key));
        }
    }

    pub fn due(&self) -> Option<Moment> {
        let round = (!self.watches.is_empty()).then_some(self.round_at);
        self.timers
            .first()
            .map(|(due, _)| *due)
            .into_iter()
            .chain(round)
            .chain(self.reach.values().filter_map(Reach::due))
            .min()
    }

    pub fn advance(&mut self, now: Moment, links: &[Link]) {
        if self.round_at <= now {
            self.visit_next(now);
        }
        let mut wants_witness = BTreeSet::new();
        let due: Vec<WatchKey> = self.timers.iter().take_while(|(due, _)| *due <= now).map(|(_, key)| *key).collect();
        for key in due {
            let mut frames = Vec::new();
            let step = self.update(key, |watch, timing| {
                if !watch.is_usable() {
                    watch.presume_alive(now, timing);
                    return (Step::Sent, watch.witness_from);
                }
                (watch.step(now, timing, &mut |frame| frames.push(Finding::Send(key.0, frame))), watch.witness_from)
            });
            self.findings.append(&mut frames);
            match step {
                Some((Step::WantsWitness, _)) => _ = wants_witness.insert(key.0),
                Some((Step::Died, witness_from)) => self.died(key, witness_from, now),
                Some((Step::Blocked, _)) => self.findings.push(Finding::EchoBlocked(key)),
                Some((Step::Sent, _)) | None => {}
            }
        }
        for (link, reach) in self.reach.iter_mut().filter(|(_, reach)| reach.due().is_some_and(|due| due <= now)) {
            if reach.step(now) {
                wants_witness.insert(*link);
            } else {
                self.findings.push(Finding::Recovered);
            }
        }
        for link in links.iter().filter(|link| wants_witness.contains(&link.index)) {
            self.seek_witness(link);
        }
    }

    fn died(&mut self, key: WatchKey, witness_from: Moment, now: Moment) {
        if !self.witnessed_since(key.0, witness_from) && self.reach.entry(key.0).or_default().doubt(now) {
            self.findings.push(Finding::CutOff(key.0));
        }
        self.findings.push(Finding::Died(key));
    }

    fn seek_witness(&mut self, link: &Link) {
        let mut send = |frame| self.findings.push(Finding::Send(link.index, frame));
        self.reach.entry(link.index).or_default().questions(link).for_each(&mut send);
        let watches = self.watches.range_mut((link.index, 0)..=(link.index, PeerId::MAX)).map(|(_, watch)| watch);
        for watch in watches.filter(|watch| watch.dead_since.is_none()).take(5) {
            watch.probe(watch.echo == Echo::Blocked, &mut send);
        }
    }

    fn visit_next(&mut self, now: Moment) {
        let after = self.watches.range((Bound::Excluded(self.round_cursor), Bound::Unbounded));
        let next = after.chain(self.watches.range(..=self.round_cursor)).find(|(_, watch)| watch.due.is_none());
        let slowly = next.is_some_and(|(_, watch)| watch.echo == Echo::Blocked);
        self.round_at = now.next_multiple(self.timing.echo * if slowly { 20 } else { 1 });
        if let Some(key) = next.map(|(key, _)| *key) {
            self.round_cursor = key;
            self.update(key, |watch, _| watch.due = Some(now));
        }
    }

    fn on_link(&self, link: LinkIndex) -> impl Iterator<Item = (&WatchKey, &Watch)> {
        self.watches.range((link, 0)..=(link, PeerId::MAX))
    }

    /// Changes a watch and keeps its timer in step.
    fn update<T>(&mut self, key: WatchKey, change: impl FnOnce(&mut Watch, Timing) -> T) -> Option<T> {
        let watch = self.watches.get_mut(&key)?;
        if let Some(due) = watch.due {
            self.timers.remove(&(due, key));
        }
        let outcome = change(watch, self.timing);
        self.timers.extend(watch.due.map(|due| (due, key)));
        Some(outcome)
    }
}
