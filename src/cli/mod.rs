//! The command line. Every flag here is a promise to users: add few, and change none.

mod agent;
mod arguments;
mod command_flags;
pub mod commands;
#[cfg(test)]
mod documented;
mod examples;
pub mod logging;
mod observe;
mod values;

pub use agent::AgentFlags;
pub use arguments::{CleanupFlags, Cli, ClusterFlags, Command, Migration};
pub use command_flags::{
    DoctorFlags, DrainFlags, ExplainFlags, ExplainSubject, OutputFlag, RebalanceFlags, StatusFlags,
};
