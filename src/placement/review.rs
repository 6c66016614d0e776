//! Looks at addresses one by one, and records the state that each is left in.

use std::{net::IpAddr, ops::Bound};

use super::{
    Action, Mode, Placement,
    liveness::WatchKey,
    reporting::News,
    sentinel::Sentinel,
    slot::{Phase, Slot, Wish},
    time::Moment,
};
use crate::model::{
    network::{Link, choose_link},
    report::Status,
    rules::Rules,
    state::{Cause, State},
};

/// Reviews in one `advance`, so that frames and echoes get their turn in between.
const BATCH: usize = 256;

/// A pass over all addresses, after something changed that could concern any of them.
#[derive(Debug, Default)]
pub struct Sweep {
    /// Where the running pass goes on.
    from: Option<Bound<IpAddr>>,
    again: bool,
}

/// What a review concludes about an address.
pub struct Outcome {
    pub status: Status,
    /// Peers and commands could not work the status out for themselves.
    pub published: bool,
    pub wake: Moment,
}

impl Sweep {
    pub fn start(&mut self) {
        self.again = matches!(self.from, Some(Bound::Excluded(_)));
        self.from.get_or_insert(Bound::Unbounded);
    }

    pub fn is_running(&self) -> bool {
        self.from.is_some()
    }
}

impl Outcome {
    pub fn of(status: Status) -> Self {
        Outcome { published: status.state.is_held() || status.state.is_refusal(), status, wake: Moment::NEVER }
    }

    pub fn until(self, wake: Moment) -> Self {
        Outcome { wake: self.wake.min(wake), ..self }
    }
}

impl Placement {
    pub(super) fn review_some(&mut self) {
        for _ in 0..BATCH {
            let Some(address) = self.next_to_review() else { return self.dirty.shrink_to(BATCH) };
            self.advance_survey(address);
            self.with_slot(address, |this, slot| {
                slot.dirty = true;
                let outcome = this.review(address, slot);
                this.record(address, slot, outcome);
            });
            if let Some(slot) = self.slots.get_mut(&address) {
                slot.dirty = false;
            }
        }
    }

    /// Lends out an address's slot, and has it reviewed afterwards.
    pub(super) fn with_slot(&mut self, address: IpAddr, change: impl FnOnce(&mut Self, &mut Slot)) {
        let Some(mut slot) = self.slots.remove(&address) else { return };
        change(self, &mut slot);
        if !std::mem::replace(&mut slot.dirty, true) {
            self.dirty.push_back(address);
        }
        self.slots.insert(address, slot);
    }

    pub(super) fn with_slots(&mut self, concerned: impl Fn(&Slot) -> bool, change: impl Fn(&mut Self, &mut Slot)) {
        let addresses: Vec<IpAddr> =
            self.slots.iter().filter(|(_, slot)| concerned(slot)).map(|(address, _)| address).collect();
        for address in addresses {
            self.with_slot(address, &change);
        }
    }

    pub(super) fn is_every_node(&self, link: Option<&Link>) -> bool {
        match self.config.mode {
            Mode::Auto => link.is_some_and(|link| link.mac.is_none()),
            Mode::OneNode => false,
            Mode::EveryNode => true,
        }
    }

    /// Moves an address's share of our watching from one peer to another.
    pub(super) fn stand_by(&mut self, current: &mut Option<WatchKey>, wanted: Option<WatchKey>) {
        if *current == wanted {
            return;
        }
        if let Some(key) = std::mem::replace(current, wanted)
            && self.liveness.stand_by(key, -1, self.now) == 0
        {
            self.sentinels.remove(&key);
        }
        if let Some(key) = wanted {
            self.liveness.stand_by(key, 1, self.now);
            self.sentinels.entry(key).or_insert_with(|| Sentinel::new(self.now));
        }
    }

    fn next_to_review(&mut self) -> Option<IpAddr> {
        if self.timers.first().is_some_and(|(due, _)| *due <= self.now) {
            return self.timers.pop_first().map(|(_, address)| address);
        }
        if let Some(address) = self.dirty.pop_front() {
            return Some(address);
        }
        loop {
            let next = self.slots.iter_from(self.sweep.from?).next().map(|(address, _)| address);
            self.sweep.from =
                next.map(Bound::Excluded).or_else(|| std::mem::take(&mut self.sweep.again).then_some(Bound::Unbounded));
            if next.is_some() {
                return next;
            }
        }
    }

    fn review(&mut self, address: IpAddr, slot: &mut Slot) -> Outcome {
        match slot.wish.clone() {
            Wish::Refused(state) => {
                self.step_aside(address, slot);
                Outcome::of(Status::of(state))
            }
            Wish::Adopted { link, expires } => self.review_adopted(address, slot, link, expires),
            Wish::Claimed(rules) => self.review_claimed(address, slot, &rules),
        }
    }

    fn review_claimed(&mut self, address: IpAddr, slot: &mut Slot, rules: &Rules) -> Outcome {
        let link = choose_link(&self.profile.links, address, &rules.interfaces);
        if let Some((link, gateway)) = link.zip(rules.gateway) {
            self.liveness.remember_gateway(link.index, gateway);
        }
        let every_node = self.is_every_node(link);
        if let Phase::Holding(hold) = &mut slot.phase {
            let ranking = self.rank(address, rules, None, every_node);
            if let Some(outcome) = self.review_hold(address, hold, &mut slot.queued, rules, &ranking, every_node) {
                return outcome;
            }
            self.release(address, slot);
        }
        self.review_away(address, slot, rules, every_node)
    }

    fn record(&mut self, address: IpAddr, slot: &mut Slot, Outcome { status, published, wake }: Outcome) {
        // A survey of the same address may have its timer at the same moment.
        if !self.surveys.contains_key(&address) {
            self.timers.remove(&(slot.wake, address));
        }
        slot.wake = wake;
        if wake != Moment::NEVER {
            self.timers.insert((wake, address));
        }
        if slot.status.as_deref() == Some(&status) && slot.published == published {
            return;
        }
        let before = slot.status.as_ref().map(|status| status.state);
        let was_held = before.is_some_and(State::is_held);
        let goes_on = before == Some(status.state) || (was_held && status.state.is_held());
        if !goes_on && (before.is_some() || slot.since == 0) {
            slot.since = self.wall_clock;
        }
        let is_announced = slot.hold().is_some_and(|hold| !hold.every_node && self.wire_on(hold.link).is_some());
        if is_announced && !slot.published && (status.state, status.cause) == (State::Held, Some(Cause::New)) {
            self.reporting.note(News::Routine);
        } else if published || slot.published {
            self.reporting.note(News::Pressing);
        }
        slot.published = published;
        slot.status = Some(self.statuses.intern(status));
        self.actions.push_back(Action::Changed { address, status: slot.status.clone(), was_held, published });
    }
}
