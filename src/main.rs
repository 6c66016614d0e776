//! extip: a node agent that serves Kubernetes Services' addresses. `docs/architecture.md` is the map.

mod agent;
mod claims;
mod cli;
#[cfg(test)]
mod fuzz;
mod ipam;
mod kernel;
mod kubernetes;
mod model;
mod observe;
mod placement;
mod queue;
mod support;

use std::process::ExitCode;

fn main() -> ExitCode {
    let cli = cli::Cli::from_arguments();
    cli.log.start_logging();
    let outcome = match &cli.command {
        Some(command) => cli::commands::run(command, &cli),
        None => agent::run(&cli.agent, &cli.cluster).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        cli::commands::tell(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
