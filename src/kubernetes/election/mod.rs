//! Elects the one agent that hands out addresses and speaks for the cluster.

mod election;
pub mod writer;

pub use election::{Election, LeaseWrite, Turn, Written};

pub const LEASE_NAME: &str = "extip-leader";
pub const LEDGER_ANNOTATION: &str = "extip.io/ledger";
