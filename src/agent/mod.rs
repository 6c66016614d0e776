//! The agent joins the stages to the API server, the kernel and the network.

mod background;
mod event_loop;
mod forwarding;
mod heap;
mod journal;
mod leadership;
mod monitoring;
mod pipeline;
mod reporter;
mod setup;
#[cfg(test)]
mod simulation;
mod start;
mod surroundings;
mod turn;
mod watches;

pub use start::run;
