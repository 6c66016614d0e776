//! Waiting on conditions. Deadlines are generous: they only end a scenario that has failed.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub(crate) const PATIENCE: Duration = Duration::from_secs(45);

#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(PATIENCE, what, condition);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let met = poll(limit, || condition().then_some(())).is_some();
    assert!(met, "after {limit:?}, still not true: {what}");
}

#[track_caller]
pub fn eventually_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(PATIENCE, look).expect(what)
}

#[track_caller]
pub fn eventually_eq<T: PartialEq + Debug>(what: &str, expected: T, mut look: impl FnMut() -> T) {
    if poll(PATIENCE, || (look() == expected).then_some(())).is_none() {
        assert_eq!(look(), expected, "after {PATIENCE:?}: {what}");
    }
}

/// Fails if the condition is ever seen false during `period`.
#[track_caller]
pub fn throughout(period: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    let broken = poll(period, || (!condition()).then_some(())).is_some();
    assert!(!broken, "after {:?}, no longer true: {what}", start.elapsed());
}

/// Lets a fault last, or gives something that must not happen the time to.
pub fn pause(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds));
}

pub(crate) fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = look();
        if found.is_some() || start.elapsed() >= limit {
            return found;
        }
        sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}
