//! Settings for the tests whose input proptest generates.

use proptest::test_runner::{Config, RngSeed};

/// Runs the same cases every time, so that a failure repeats without a file that records it.
pub fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}
