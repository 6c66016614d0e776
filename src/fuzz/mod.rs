//! Fuzz targets for everything that reads outside input. bolero drives them.
//!
//! A target is a test whose name starts with `fuzzed_`. `cargo test` runs it briefly on random edits of its valid
//! samples. `scripts/fuzz` runs it under libFuzzer, guided by coverage, with those samples as the first corpus.

mod harness;
mod objects;
mod placement;
mod values;

pub use harness::{assert_in_proportion, run, run_slow};
