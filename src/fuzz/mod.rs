//! A seeded mutation fuzzer, and its tests of all that reads outside input.
//!
//! `FUZZ_CASES` sets the number of cases for each test, and `FUZZ_SEED` the first seed. Each case has its own.

mod mutate;
mod objects;
mod placement;
mod values;

use std::{env, fmt::Debug, panic};

use fastrand::Rng;

pub use mutate::{bytes, json, text};

const CASES: u64 = 2_000;

/// Runs `case` with many seeds. It returns whether its input was accepted, which some must be and some not.
pub fn run(case: impl FnMut(&mut Rng) -> bool) {
    run_slow(1, case);
}

/// For a case that costs as much as `cost` ordinary ones.
pub fn run_slow(cost: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (first, cases) = (setting("FUZZ_SEED").unwrap_or(0), setting("FUZZ_CASES").unwrap_or(CASES).div_ceil(cost));
    let mut accepted = 0;
    for seed in first..first + cases {
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        accepted += u64::from(outcome.unwrap_or_else(|_| panic!("replay with FUZZ_SEED={seed} FUZZ_CASES=1")));
    }
    assert!(cases < CASES / cost || (1..cases).contains(&accepted), "{accepted} of {cases} inputs were accepted");
}

/// Short input must not become a large value, as a range would if it were spelled out.
#[track_caller]
pub fn assert_in_proportion(input: impl AsRef<[u8]>, output: &impl Debug) {
    let (read, made) = (input.as_ref().len(), format!("{output:?}").len());
    assert!(made <= 2_048 + 64 * read, "{read} bytes became {made}");
}

pub fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}
