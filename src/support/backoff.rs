//! Exponential backoff, with or without jitter.

use std::time::Duration;

use fastrand::Rng;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

/// A backoff that counts the consecutive failures of one operation itself.
pub struct Attempts {
    backoff: Backoff,
    failures: u32,
}

impl Backoff {
    /// The pause without jitter: `first`, doubled for each earlier failure, up to `longest`.
    pub fn span(self, earlier_failures: u32) -> Duration {
        self.first.saturating_mul(2_u32.saturating_pow(earlier_failures)).min(self.longest)
    }

    /// A random pause between half and all of `span`, so that agents do not all retry at the same moment.
    pub fn pause(self, earlier_failures: u32, random: &mut Rng) -> Duration {
        self.span(earlier_failures).mul_f64(0.5 + random.f64() / 2.0)
    }
}

impl Attempts {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Attempts { backoff: Backoff { first, longest }, failures: 0 }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.backoff.pause(self.failures, &mut Rng::new());
        self.failures = self.failures.saturating_add(1);
        pause
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_ceiling_and_vary() {
        let mut attempts = Attempts::new(Duration::from_secs(1), Duration::from_secs(8));
        let pauses: Vec<f64> = (0..6).map(|_| attempts.pause().as_secs_f64()).collect();
        for (pause, span) in pauses.iter().zip([1.0, 2.0, 4.0, 8.0, 8.0, 8.0]) {
            assert!((span / 2.0..=span).contains(pause), "{pauses:?}");
        }
        assert_ne!(pauses[4], pauses[5]);
        attempts.reset();
        assert!(attempts.pause() <= Duration::from_secs(1));
    }
}
