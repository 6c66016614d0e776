//! The commands that a person runs, such as `extip status`. Each command has its own module.

mod cleanup;
mod crd;
mod doctor;
#[cfg(test)]
mod documented;
mod drain;
mod explain;
mod manual;
mod migrate;
mod moves;
mod output;
mod rebalance;
mod requests;
mod status;
mod view;

use std::process::ExitCode;

use anyhow::bail;

use crate::cli::{Cli, Command, Migration};
pub use output::tell;

pub fn run(command: &Command, cli: &Cli) -> anyhow::Result<ExitCode> {
    match command {
        Command::Drain(_) | Command::Undrain(_) if cli.agent.dry_run => {
            bail!("drain and undrain have no dry run; leave out --dry-run, or unset EXTIP_DRY_RUN")
        }
        Command::Status(flags) => block_on(status::run(cli, flags)),
        Command::Explain(flags) => block_on(explain::run(cli, flags)),
        Command::Doctor(flags) => block_on(doctor::run(cli, flags)),
        Command::Drain(flags) => block_on(drain::drain(cli, flags)),
        Command::Undrain(flags) => block_on(drain::undrain(cli, flags)),
        Command::Rebalance(flags) => block_on(rebalance::run(cli, flags)),
        Command::Cleanup(flags) => block_on(cleanup::run(cli, flags)),
        Command::Crd => crd::run(),
        Command::Migrate(Migration::Metallb { file }) => block_on(migrate::metallb(file, &cli.cluster.access())),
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
