//! A fake kernel on a fake clock, with the habits that `kernel_facts` pins, and a ledger that runs on it.

use std::{
    collections::VecDeque,
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::kernel::worker::{
    Notice, Settings,
    facts::{Address, Change, Event, Interface, Outcome, Slot},
    ledger::{Ledger, Report},
    mark::Mark,
};

pub const LINKS: [u32; 2] = [2, 3];

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub slot: Slot,
    pub marked: bool,
    pub until: Option<Instant>,
}

pub struct World {
    pub now: Instant,
    pub ledger: Ledger,
    /// In the order of their adding.
    pub entries: Vec<Entry>,
    pub news: VecDeque<Event>,
    /// Out of 100.
    pub failure_rate: u8,
    pub changes: Vec<Change>,
    pub notices: Vec<Notice>,
    pub warnings: Vec<String>,
    pub random: fastrand::Rng,
}

impl World {
    pub fn new(settings: &Settings, seed: u64) -> World {
        let now = Instant::now();
        let mut world = World {
            now,
            ledger: Ledger::new(settings, true, now, seed),
            entries: Vec::new(),
            news: VecDeque::new(),
            failure_rate: 0,
            changes: Vec::new(),
            notices: Vec::new(),
            warnings: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        };
        world.restart(settings);
        world
    }

    pub fn restart(&mut self, settings: &Settings) {
        self.ledger = Ledger::new(settings, true, self.now, self.random.u64(..));
        let link =
            |index| Interface { index, name: format!("eth{index}").into(), carrier: true, ..Interface::default() };
        self.ledger.compare_links(LINKS.map(link).into());
        self.overrun();
    }

    /// The waiting notifications are lost, and a dump makes up for them.
    pub fn overrun(&mut self) {
        self.news.clear();
        let addresses: Vec<_> = self.entries.iter().map(|entry| self.describe(*entry)).collect();
        let mut comparison = self.ledger.compare_addresses(self.now);
        addresses.into_iter().for_each(|address| comparison.see(address));
        comparison.finish();
        self.ledger.stale.addresses = false;
    }

    /// Adds, or replaces in place.
    pub fn put(&mut self, entry: Entry) {
        let blocked = self.blocks(entry.slot);
        match self.entries.iter_mut().find(|old| old.slot == entry.slot) {
            Some(old) => *old = entry,
            None if blocked => return,
            None => self.entries.push(entry),
        }
        self.news.push_back(Event::Address(self.describe(entry)));
    }

    pub fn delete(&mut self, slot: Slot) {
        if self.entry(slot).is_some() {
            self.entries.retain(|entry| entry.slot != slot);
            self.news.push_back(Event::AddressGone(slot));
        }
    }

    /// The kernel removes what has expired, but is not heard to before the next step.
    pub fn pass(&mut self, time: Duration) {
        self.now += time;
        let expired = self.entries.iter().filter(|entry| entry.until.is_some_and(|until| until <= self.now));
        expired.map(|entry| entry.slot).collect::<Vec<_>>().into_iter().for_each(|slot| self.delete(slot));
    }

    pub fn step(&mut self) -> bool {
        while let Some(event) = self.news.pop_front() {
            self.ledger.observe(event, self.now);
        }
        if self.ledger.stale.addresses {
            self.overrun();
        }
        let renewing = self.ledger.queue_renewal();
        let asked = self.now;
        let change = self.ledger.next_change(asked);
        if let Some(change) = change {
            // The request takes a moment to reach the kernel.
            self.pass(Duration::from_millis(20));
            let outcome = self.apply(change);
            self.ledger.record(change, outcome, asked);
        }
        for report in self.ledger.reports.drain(..) {
            match report {
                Report::Notice(notice) => self.notices.push(notice),
                Report::Warning(text) => self.warnings.push(text),
                Report::Released(_) => {}
            }
        }
        renewing || change.is_some()
    }

    pub fn settle(&mut self) {
        assert!((0..10_000).any(|_| !self.step()), "the ledger never rests");
    }

    pub fn ours(&self, address: IpAddr) -> Vec<Entry> {
        self.entries.iter().filter(|entry| entry.marked && entry.slot.address == address).copied().collect()
    }

    fn apply(&mut self, change: Change) -> Outcome {
        self.changes.push(change);
        let existing = self.entry(change.slot());
        if self.random.u8(..100) < self.failure_rate {
            return Outcome::Refused("no memory".into());
        }
        assert!(existing.is_none_or(|entry| entry.marked), "{change:?} touches a foreign address");
        match change {
            Change::Add { slot, .. } if self.blocks(slot) => return Outcome::Refused("exists".into()),
            Change::Refresh { .. } if existing.is_none() && self.ledger.is_mid_move() => self.write(change),
            Change::Refresh { .. } if existing.is_none() => panic!("{change:?} brings back an address"),
            Change::Add { .. } | Change::Refresh { .. } => self.write(change),
            Change::Remove { .. } if existing.is_none() => return Outcome::Absent,
            Change::Remove { slot, .. } => self.delete(slot),
        }
        Outcome::Done
    }

    fn write(&mut self, change: Change) {
        if let Change::Add { slot, lifetime, .. } | Change::Refresh { slot, lifetime, .. } = change {
            let until = lifetime.map(|seconds| self.now + Duration::from_secs(seconds.into()));
            self.put(Entry { slot, marked: true, until });
        }
    }

    fn entry(&self, slot: Slot) -> Option<Entry> {
        self.entries.iter().find(|entry| entry.slot == slot).copied()
    }

    fn blocks(&self, slot: Slot) -> bool {
        let same_but_for_mask = |old: Slot| old.address == slot.address && old.link == slot.link;
        self.entries.iter().any(|old| old.slot == slot || slot.address.is_ipv6() && same_but_for_mask(old.slot))
    }

    fn describe(&self, entry: Entry) -> Address {
        let lifetime = entry.until.map(|until| (until - self.now).as_secs_f64().ceil() as u32);
        let mark = if entry.marked { Mark::Both } else { Mark::None };
        Address { slot: entry.slot, mark, lifetime, secondary: false, tentative: false, global: true }
    }
}
