#![allow(dead_code, unused_imports)]

mod api;
mod claims;
mod cli;
mod cluster;
mod leases;
mod model;
mod placement;
mod watch;

fn main() {
    let cli = cli::Cli::from_arguments();
    cli.log.start_logging();
}
