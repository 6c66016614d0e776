//! Growing, jittered pauses between attempts.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Backoff { first, longest, next: first }
    }

    /// Between half and all of a span that doubles each time, so that agents do not return in step.
    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_ceiling_and_vary() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(8));
        let pauses: Vec<f64> = (0..6).map(|_| backoff.pause().as_secs_f64()).collect();
        for (pause, span) in pauses.iter().zip([1.0, 2.0, 4.0, 8.0, 8.0, 8.0]) {
            assert!((span / 2.0..=span).contains(pause), "{pauses:?}");
        }
        assert_ne!(pauses[4], pauses[5]);
        backoff.reset();
        assert!(backoff.pause() <= Duration::from_secs(1));
    }
}
