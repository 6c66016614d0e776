//! Settings for the tests whose input proptest generates.

use proptest::test_runner::{Config, RngSeed};

/// Runs the same cases every time, so that a failure repeats without a file that records it.
pub fn cases(cases: u32) -> Config {
    // The default limit stops shrinking while a long list still has steps that play no part in the failure.
    Config {
        cases,
        max_shrink_iters: 100_000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    }
}
