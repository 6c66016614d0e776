//! Notices when the addresses of a peer without an agent expire.
//!
//! They share one expiry, so a request for any one of them tells about all.

use std::net::IpAddr;

use crate::{
    model::mac::Mac,
    placement::{
        time::Moment,
        timers::{EXPIRY_PROBE, Timers},
    },
};

const RETRIES: u8 = 8;

/// Which to ask for, among the peer's addresses that this node stands by for.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// The next in order, starting over after the last.
    After(Option<IpAddr>),
    Same(IpAddr),
}

#[derive(Debug)]
pub struct ExpiryProbe {
    pub due: Moment,
    /// The address asked for last. They take turns, because one that no other node could take never expires.
    address: Option<IpAddr>,
    unanswered: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub enum ExpiryResult {
    Idle,
    Request(Mac, IpAddr),
    Expired,
}

impl ExpiryProbe {
    pub fn new(now: Moment) -> Self {
        ExpiryProbe { due: now.next_multiple(EXPIRY_PROBE), address: None, unanswered: 0 }
    }

    /// Call it when `due` has come. `find` gives the address and the peer's MAC, or nothing if there is no need to ask.
    pub fn poll(
        &mut self,
        now: Moment,
        timers: Timers,
        find: impl Fn(Target) -> Option<(IpAddr, Mac)>,
    ) -> ExpiryResult {
        let target = self.address.filter(|_| self.unanswered > 0).map_or(Target::After(self.address), Target::Same);
        let has_expired = self.unanswered > RETRIES;
        let Some((address, mac)) = (!has_expired).then(|| find(target)).flatten() else {
            *self = ExpiryProbe::new(now);
            return if has_expired { ExpiryResult::Expired } else { ExpiryResult::Idle };
        };
        // Slower than a run of echoes, so that a dead node is found dead first.
        self.due = now + timers.retry * if self.unanswered == 0 { 6 } else { 2 };
        (self.address, self.unanswered) = (Some(address), self.unanswered + 1);
        ExpiryResult::Request(mac, address)
    }

    /// `sharers` is how many probes share one probe's allowance of frames.
    pub fn reply_heard(&mut self, address: IpAddr, sharers: u32, now: Moment) {
        if self.address == Some(address) {
            (self.unanswered, self.due) = (0, now + EXPIRY_PROBE * sharers);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::placement::fixtures::{PEER_MAC, v4};

    fn targets(target: Target) -> Option<(IpAddr, Mac)> {
        match target {
            Target::After(last) => Some((if last == Some(v4(7)) { v4(8) } else { v4(7) }, PEER_MAC)),
            Target::Same(address) => Some((address, PEER_MAC)),
        }
    }

    #[test]
    fn addresses_take_turns_and_one_that_stays_silent_has_expired() {
        let timers = Timers::new(Duration::from_millis(300));
        let mut probe = ExpiryProbe::new(Moment::START);
        assert_eq!(probe.poll(probe.due, timers, |_| None), ExpiryResult::Idle);
        assert_eq!(probe.poll(probe.due, timers, targets), ExpiryResult::Request(PEER_MAC, v4(7)));
        probe.reply_heard(v4(7), 1, probe.due);
        for _ in 0..=RETRIES {
            assert_eq!(probe.poll(probe.due, timers, targets), ExpiryResult::Request(PEER_MAC, v4(8)));
        }
        assert_eq!(probe.poll(probe.due, timers, targets), ExpiryResult::Expired);
    }
}
