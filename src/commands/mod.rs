//! What a person runs, as against the agent. Each command has its own module.

mod manual;
mod output;

use std::process::ExitCode;

use crate::cli::{Cli, Command};
pub use output::tell;

pub fn run(command: &Command, _cli: &Cli) -> anyhow::Result<ExitCode> {
    match command {
        Command::Cleanup(_) => anyhow::bail!("this build cannot clean up"),
        Command::Completions { shell } => manual::completions(*shell),
        Command::Man => manual::man_page(),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
