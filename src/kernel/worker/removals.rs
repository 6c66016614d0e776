//! Slows down an endless fight with a program that removes the addresses that it does not know. Pure.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

/// An address may be lost this many times in a row, and still be put back at once.
pub const FREE_REMOVALS: u8 = 8;
/// An address that stays this long has ended its fight.
const PEACE: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RemovalBackoff {
    rounds: BTreeMap<IpAddr, Fight>,
    /// When the last of the fights will be over, if nothing more is lost.
    over: Option<Instant>,
    reported: bool,
}

struct Fight {
    losses: u8,
    resume: Instant,
}

impl RemovalBackoff {
    /// Returns true when a fight is to be reported: once, however many addresses it is about.
    pub fn lost(&mut self, address: IpAddr, now: Instant) -> bool {
        let earlier = self.rounds.get(&address).filter(|fight| now < fight.resume + PEACE);
        let losses = earlier.map_or(0, |fight| fight.losses).saturating_add(1);
        let pause = losses
            .checked_sub(FREE_REMOVALS + 1)
            .map(|excess| FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(excess.into())).min(LONGEST_PAUSE));
        let resume = now + pause.unwrap_or_default();
        self.rounds.insert(address, Fight { losses, resume });
        self.over = self.over.max(Some(resume + PEACE));
        pause.is_some() && !std::mem::replace(&mut self.reported, true)
    }

    pub fn paused_until(&self, address: IpAddr, now: Instant) -> Option<Instant> {
        self.rounds.get(&address).map(|fight| fight.resume).filter(|resume| *resume > now)
    }

    pub fn over(&self) -> Option<Instant> {
        self.over
    }

    pub fn forget_if_over(&mut self, now: Instant) {
        if self.over.is_some_and(|over| over <= now) {
            *self = RemovalBackoff::default();
        }
    }
}
