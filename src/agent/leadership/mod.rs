//! Leadership: the election, and the allocator that works while this agent leads.

#[cfg(test)]
mod allocation_tests;
mod candidate;
mod driver;
#[cfg(test)]
mod simulation;

pub use driver::Leadership;
