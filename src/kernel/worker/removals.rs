//! Backs off when another program keeps removing our addresses, as some network managers do. Pure.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use crate::support::backoff::Backoff;

/// An address may be removed this many times in a row, and still be put back at once.
pub const FREE_REMOVALS: u8 = 8;
/// Once an address has stayed this long, its earlier removals no longer count.
const RESET_AFTER: Duration = Duration::from_secs(5);
const PAUSE: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(10) };

#[derive(Default)]
pub struct RemovalBackoff {
    addresses: BTreeMap<IpAddr, Removals>,
    /// When no removal will count any more, unless another happens first.
    reset_at: Option<Instant>,
    warned: bool,
}

struct Removals {
    count: u8,
    /// When the address may be put back.
    resume: Instant,
}

impl RemovalBackoff {
    /// Counts a removal. Returns true if a warning is due: once, however many addresses are affected.
    pub fn removed(&mut self, address: IpAddr, now: Instant) -> bool {
        let earlier = self.addresses.get(&address).filter(|removals| now < removals.resume + RESET_AFTER);
        let count = earlier.map_or(0, |removals| removals.count).saturating_add(1);
        let pause = count.checked_sub(FREE_REMOVALS + 1).map(|excess| PAUSE.span(excess.into()));
        let resume = now + pause.unwrap_or_default();
        self.addresses.insert(address, Removals { count, resume });
        self.reset_at = self.reset_at.max(Some(resume + RESET_AFTER));
        pause.is_some() && !std::mem::replace(&mut self.warned, true)
    }

    pub fn paused_until(&self, address: IpAddr, now: Instant) -> Option<Instant> {
        self.addresses.get(&address).map(|removals| removals.resume).filter(|resume| *resume > now)
    }

    pub fn reset_at(&self) -> Option<Instant> {
        self.reset_at
    }

    pub fn reset_if_due(&mut self, now: Instant) {
        if self.reset_at.is_some_and(|due| due <= now) {
            *self = RemovalBackoff::default();
        }
    }
}
