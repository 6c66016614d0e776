//! Hands out addresses from pools to LoadBalancer Services. All but `writer` is pure.

mod agenda;
mod allocator;
mod barred;
mod choice;
mod inventory;
mod ledger;
mod rivals;
mod sharing;
#[cfg(test)]
mod simulation;
mod tenure;
#[cfg(test)]
mod tests;
mod troubles;
mod verdict;
pub mod writer;

pub use allocator::{Action, Allocator, Setting};
pub use ledger::{Intent, Outcome};
