//! Turns jobs into changes, one at a time, each planned from the latest state.

use std::{
    net::IpAddr,
    ops::Bound::{Excluded, Unbounded},
    time::Instant,
};

use super::{Held, Ledger, Report, Tick, Want};
use crate::{
    kernel::worker::{
        Notice,
        facts::{Change, Outcome, Slot},
    },
    queue::{Job, Ticket},
};

/// This close to its expiry an address counts as gone, because a refresh might bring it back.
const MARGIN: Tick = 3;

enum Plan {
    Make(Change),
    Wait(Instant),
    Refuse(String),
    Expired,
    Settled,
}

impl Ledger {
    /// The next change to make. Its outcome must be passed to [`Ledger::record`].
    pub fn next_change(&mut self, now: Instant) -> Option<Change> {
        self.fights.forget_if_over(now);
        loop {
            let ticket = self.current.take().or_else(|| self.queue.pop(now))?;
            let address = ticket.cidr.ip();
            let plan = match (ticket.job, self.wanted.get(&address).copied()) {
                (Job::Add, Some(want)) if want.prefix == ticket.cidr.prefix() => self.plan_add(address, want, now),
                (Job::Delete, None) => self.plan_removal(address, |_| true).unwrap_or(Plan::Settled),
                // A job for another mask of this address has taken over.
                _ => continue,
            };
            match plan {
                Plan::Make(change) => {
                    self.current = Some(ticket);
                    return Some(change);
                }
                Plan::Wait(until) => self.queue.postpone(ticket, until),
                Plan::Refuse(error) => self.fail(ticket, error, now),
                Plan::Expired => self.lose(address),
                Plan::Settled => self.settle(address),
            }
        }
    }

    /// `asked` is the time that was given to [`Ledger::next_change`].
    pub fn record(&mut self, change: Change, outcome: Outcome, asked: Instant) {
        let slot = change.slot();
        match (change, outcome) {
            (_, Outcome::Refused(cause)) => {
                let (cidr, link) = (slot.cidr(), self.host.link_name(slot.link));
                let error = match change {
                    Change::Add { .. } => format!("cannot add {cidr} to {link}: {cause}"),
                    Change::Refresh { .. } => format!("cannot renew {cidr} on {link}: {cause}"),
                    Change::Remove { .. } => format!("cannot remove {cidr} from {link}: {cause}"),
                };
                if let Some(ticket) = self.current.take() {
                    self.fail(ticket, error, asked);
                }
            }
            (_, Outcome::Absent) => self.vanished(slot, asked),
            (Change::Add { lifetime, .. } | Change::Refresh { lifetime, .. }, Outcome::Done) => {
                self.held.insert(slot, Held::until(self.tick_after(asked, lifetime)));
                // From here on a removal is a loss, so that a fight cannot spin inside one job.
                if let Some(want) = self.wanted.get_mut(&slot.address) {
                    want.create = false;
                }
                self.pay_answer(slot.address);
            }
            (Change::Remove { .. }, Outcome::Done) => {
                self.held.remove(&slot);
                if let Some(want) = self.wanted.get_mut(&slot.address) {
                    want.create |= !self.held.contains_key(&want.slot(slot.address));
                }
            }
        }
    }

    /// True between the changes of one job, where a pause could leave an address out of the kernel.
    pub fn is_mid_move(&self) -> bool {
        let want = self.current.as_ref().and_then(|ticket| self.wanted.get(&ticket.cidr.ip()));
        want.is_some_and(|want| want.create)
    }

    /// Queues the next address whose expiry is behind the shared one. Returns false at the end.
    pub fn queue_renewal(&mut self) -> bool {
        while let Some(mut walk) = self.renewal.take() {
            let rest = self.held.iter_from(walk.after.map_or(Unbounded, Excluded));
            let expiry = self.tick(self.expiry);
            walk.after = rest.filter(|(_, held)| held.until < expiry).map(|(slot, _)| slot).next();
            if let Some(slot) = walk.after {
                self.renewal = Some(walk);
                self.reconsider(slot.address);
                return true;
            }
            if std::mem::take(&mut walk.again) {
                self.renewal = Some(walk);
            }
        }
        false
    }

    fn plan_add(&mut self, address: IpAddr, want: Want, now: Instant) -> Plan {
        let slot = want.slot(address);
        let horizon = self.tick(now).saturating_add(MARGIN);
        let held = self.held.get(&slot).copied();
        let alive = match held {
            Some(held) => held.until > horizon,
            None => self.copies(address).any(|(_, copy)| copy.until > horizon),
        };
        if !alive && !want.create {
            return Plan::Expired;
        }
        let Some(held) = held else { return self.plan_creation(slot, want, now) };
        if held.misplaced {
            return Plan::Make(self.removal(slot));
        }
        if held.expires() != want.expires || !alive || held.lacks_metric || held.until < self.tick(self.expiry) {
            let lifetime = self.lifetime(want, now);
            return Plan::Make(Change::Refresh { slot, lifetime, shape: self.host.shape(slot) });
        }
        self.plan_removal(address, |copy| copy != slot).unwrap_or(Plan::Settled)
    }

    fn plan_creation(&mut self, slot: Slot, want: Want, now: Instant) -> Plan {
        if self.host.link(slot.link).is_none() {
            return Plan::Refuse(format!("cannot add {}: its interface is gone", slot.cidr()));
        }
        if let Some(owner) = self.host.owner_of(slot.address) {
            let link = self.host.link_name(owner);
            return Plan::Refuse(format!("something else has put {} on {link}", slot.address));
        }
        if let Some(until) = self.fights.paused_until(slot.address, now) {
            return Plan::Wait(until);
        }
        // A link takes an IPv6 address once only, whatever the mask.
        let in_the_way = |copy: Slot| slot.address.is_ipv6() && copy.link == slot.link;
        self.plan_removal(slot.address, in_the_way).unwrap_or_else(|| {
            Plan::Make(Change::Add { slot, lifetime: self.lifetime(want, now), shape: self.host.shape(slot) })
        })
    }

    fn plan_removal(&self, address: IpAddr, unwanted: impl Fn(Slot) -> bool) -> Option<Plan> {
        self.copies(address).find(|(copy, _)| unwanted(*copy)).map(|(copy, _)| Plan::Make(self.removal(copy)))
    }

    fn removal(&self, slot: Slot) -> Change {
        Change::Remove { slot, last_on_link: self.is_last_ipv4_on_link(slot) }
    }

    /// Seconds to the shared expiry, rounded up.
    fn lifetime(&mut self, want: Want, now: Instant) -> Option<u32> {
        if !want.expires {
            return None;
        }
        // A renewal is overdue, or there was none yet: the address must not be born about to expire.
        if self.expiry <= now + self.settings.lifetime / 3 {
            self.renew(now);
        }
        Some(self.tick(self.expiry).saturating_sub(self.tick(now)).div_ceil(10).max(1))
    }

    fn settle(&mut self, address: IpAddr) {
        match self.wanted.get_mut(&address) {
            Some(want) => want.create = false,
            None => self.reports.push_back(Report::Released(address)),
        }
        self.pay_answer(address);
    }

    fn pay_answer(&mut self, address: IpAddr) {
        let moved = self.copies(address).count() == 1;
        if moved && self.wanted.get_mut(&address).is_some_and(|want| std::mem::take(&mut want.answer)) {
            self.reports.push_back(Report::Notice(Notice::Bound(address)));
        }
    }

    fn fail(&mut self, ticket: Ticket, error: String, now: Instant) {
        let address = ticket.cidr.ip();
        let want = self.wanted.get_mut(&address).map(|want| want.answer = true);
        if ticket.last_error.as_ref() != Some(&error) {
            self.reports.push_back(match want {
                Some(()) => Report::Notice(Notice::Failed { address, error: error.clone() }),
                None => Report::Warning(error.clone()),
            });
        }
        self.queue.retry(ticket, error, now);
    }
}
