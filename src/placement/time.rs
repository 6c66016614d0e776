//! Time as placement sees it, and the spans that follow from `--failover-time`.

use std::{ops::Add, time::Duration};

use super::slot::ProbeKind;

/// Microseconds on this node's monotonic clock. It is never compared with another node's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub const NEVER: Moment = Moment(u64::MAX);

    pub fn since(self, earlier: Moment) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    /// The next multiple of `period`, so that periodic work shares one wake-up.
    pub fn next_multiple(self, period: Duration) -> Moment {
        let period = micros(period).max(1);
        Moment((self.0 / period + 1).saturating_mul(period))
    }
}

impl Add<Duration> for Moment {
    type Output = Moment;

    fn add(self, span: Duration) -> Moment {
        Moment(self.0.saturating_add(micros(span)))
    }
}

/// Detection takes from 0.5 to 0.85 of `--failover-time`, which leaves room to probe, bind and announce.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Between echoes to a peer that answers.
    pub echo: Duration,
    /// Before an echo counts as missed.
    pub first_wait: Duration,
    /// Between the retries after a miss, and between probes for an address.
    pub retry: Duration,
}

impl Timing {
    pub fn new(failover: Duration) -> Self {
        Timing { echo: failover / 3, first_wait: failover / 10, retry: failover / 30 }
    }

    /// A stranger may be a slow device, so only a takeover goes as fast as the flag allows.
    pub fn probe_gap(self, kind: ProbeKind) -> Duration {
        match kind {
            ProbeKind::Takeover => self.retry,
            ProbeKind::Fresh => self.retry.max(Duration::from_millis(10)),
            ProbeKind::Careful => self.retry.max(Duration::from_millis(10)) * 2,
        }
    }
}

fn micros(span: Duration) -> u64 {
    span.as_micros().try_into().unwrap_or(u64::MAX)
}
