//! Compares the desired addresses with those in the kernel, and decides on the next change.
//!
//! Pure: orders, the kernel's notifications and the time go in; changes and outputs come out. The caller passes on
//! every pending notification between two changes, so that an address's mark is checked just before it is relied on.

mod drift;
mod jobs;
mod state;

pub use self::state::{Reconciler, ReconcilerOutput, Stale};
