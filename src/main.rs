//! extip: a node agent that serves Kubernetes Services' addresses. `docs/architecture.md` is the map.

mod agent;
mod api;
mod claims;
mod cli;
mod cluster;
mod commands;
#[cfg(test)]
mod fuzz;
mod guard;
mod leader;
mod leases;
mod model;
mod netlink;
mod nftables;
mod observe;
mod placement;
mod pools;
mod queue;
#[cfg(test)]
mod seeds;
mod serve;
mod signals;
mod watch;
mod wire;
mod worker;

use std::process::ExitCode;

fn main() -> ExitCode {
    let cli = cli::Cli::from_arguments();
    cli.log.start_logging();
    let outcome = match &cli.command {
        Some(command) => commands::run(command, &cli),
        None => agent::run(&cli.agent, &cli.cluster).map(|()| ExitCode::SUCCESS),
    };
    outcome.unwrap_or_else(|error| {
        commands::tell(&format!("error: {error:#}"));
        ExitCode::FAILURE
    })
}
