//! Notices that another program keeps removing an address from this node.

use std::{collections::BTreeMap, net::IpAddr};

use super::{
    time::Moment,
    timers::{REMOVAL_BAR, REMOVAL_GAP},
};

/// A network manager's single reconfiguration may remove an address two or three times.
const TOO_MANY: u8 = 5;

#[derive(Debug, Default)]
pub struct RemovalCounts {
    /// How many times in a row each address was removed, and when last.
    runs: BTreeMap<IpAddr, (u8, Moment)>,
    next_tidy: Moment,
}

impl RemovalCounts {
    pub fn note(&mut self, address: IpAddr, now: Moment) {
        let is_current =
            |&(count, at): &(u8, Moment)| now < at + if count < TOO_MANY { REMOVAL_GAP } else { REMOVAL_BAR };
        if self.next_tidy <= now {
            self.next_tidy = now + REMOVAL_GAP;
            self.runs.retain(|_, run| is_current(run));
        }
        let before = self.runs.get(&address).filter(|run| is_current(run)).map_or(0, |(count, _)| *count);
        self.runs.insert(address, (before.saturating_add(1), now));
    }

    /// Set while this node should leave the address to others.
    pub fn barred_until(&self, address: IpAddr, now: Moment) -> Option<Moment> {
        let (count, at) = self.runs.get(&address)?;
        Some(*at + REMOVAL_BAR).filter(|until| *count >= TOO_MANY && now < *until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::fixtures::ADDRESS;

    #[test]
    fn only_removals_in_quick_succession_bar_an_address() {
        for (gap, is_barred) in [(REMOVAL_GAP / 2, true), (REMOVAL_GAP, false)] {
            let mut removals = RemovalCounts::default();
            (0..5).for_each(|count| removals.note(ADDRESS, Moment::START + gap * count));
            assert_eq!(removals.barred_until(ADDRESS, Moment::START + gap * 5).is_some(), is_barred);
            assert_eq!(removals.barred_until(ADDRESS, Moment::START + REMOVAL_BAR * 2), None);
        }
    }
}
