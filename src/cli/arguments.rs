//! The commands, the flags that all of them share, and how the arguments are parsed.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use super::{
    agent::AgentFlags,
    command_flags::{DoctorFlags, DrainFlags, ExplainFlags, RebalanceFlags, StatusFlags},
    examples,
    logging::LogFlags,
    observe::ListenFlag,
    values::{self, variable},
};
use crate::kubernetes::client::ApiAccess;

/// Puts Kubernetes Services' addresses on bare-metal nodes, and moves them when a node fails.
///
/// With no command, extip runs as the node's agent.
#[derive(Debug, Parser)]
#[command(name = "extip", version, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub agent: AgentFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    #[command(flatten)]
    pub log: LogFlags,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List every address, with its Services, holder and state
    Status(StatusFlags),
    /// Say who holds an address or a Service's addresses, why no other node does, and what to fix
    Explain(ExplainFlags),
    /// Check this node and its cluster, changing nothing; exits with 1 on a failure
    Doctor(DoctorFlags),
    /// Move a node's addresses to other nodes, and keep new ones off it
    Drain(DrainFlags),
    /// Let a drained node hold addresses again
    Undrain(DrainFlags),
    /// Even addresses out among the nodes, with the fewest moves
    Rebalance(RebalanceFlags),
    /// Remove all that extip put on this node, and nothing else; needs no API server
    Cleanup(CleanupFlags),
    /// Print the AddressPool CRD, for kubectl apply
    Crd,
    /// Print what extip needs to take over from another load balancer; changes nothing
    #[command(subcommand)]
    Migrate(Migration),
    /// Print the completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
}

#[derive(Debug, Subcommand)]
pub enum Migration {
    /// Print AddressPools for MetalLB's pools, annotations that pin today's addresses, and what does not carry over
    Metallb {
        /// Read these manifests instead of the cluster; - is standard input
        #[arg(long, short, value_name = "FILE", num_args = 1..)]
        file: Vec<PathBuf>,
    },
}

#[derive(Debug, Args)]
pub struct CleanupFlags {
    /// Say what would be removed, and remove nothing
    #[arg(long, env = "EXTIP_DRY_RUN", value_parser = values::switch)]
    pub dry_run: bool,
    /// Keep running afterwards and answer probes, as a DaemonSet's pod must
    #[arg(long)]
    pub stay: bool,
    #[command(flatten)]
    pub listen: ListenFlag,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Credentials [default: KUBECONFIG, else the pod's service account, else ~/.kube/config]
    #[arg(long, env = "EXTIP_KUBECONFIG", global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The API server's own address, for starting before the CNI and kube-proxy do
    #[arg(long, env = "EXTIP_API_SERVER", global = true, value_name = "URL", value_parser = values::server_url)]
    pub api_server: Option<http::Uri>,
    /// Where extip keeps its Leases [default: POD_NAMESPACE, else extip-system]
    #[arg(long, env = "EXTIP_NAMESPACE", global = true, value_name = "NAME", value_parser = values::namespace)]
    namespace: Option<String>,
}

impl Cli {
    /// Exits with status 2 on a bad flag.
    pub fn from_arguments() -> Cli {
        Cli::try_from_arguments(env::args_os()).unwrap_or_else(|error| examples::with_example(error).exit())
    }

    pub(super) fn try_from_arguments(
        arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    ) -> Result<Cli, clap::Error> {
        let arguments: Vec<OsString> = arguments.into_iter().map(Into::into).collect();
        let program = arguments.first().and_then(|path| Path::new(path).file_stem());
        let command = if program.is_some_and(|name| name == "kubectl-extip") { as_plugin() } else { Cli::command() };
        Cli::from_arg_matches(&without_empty_variables(command).try_get_matches_from(arguments)?)
    }
}

impl ClusterFlags {
    pub fn access(&self) -> ApiAccess {
        ApiAccess { kubeconfig: self.kubeconfig.clone(), server: self.api_server.clone() }
    }

    /// False if `namespace` is only the default.
    pub fn names_namespace(&self) -> bool {
        self.namespace.is_some() || variable("POD_NAMESPACE").is_some()
    }

    pub fn namespace(&self) -> String {
        self.namespace.clone().or_else(|| variable("POD_NAMESPACE")).unwrap_or_else(|| "extip-system".to_owned())
    }
}

/// A bare `kubectl extip` shows its help: it must not start an agent on someone's laptop.
fn as_plugin() -> clap::Command {
    let command = Cli::command().bin_name("kubectl extip").long_about(None);
    command.subcommand_required(true).arg_required_else_help(true).mut_args(|flag| {
        let for_the_agent = !flag.is_global_set();
        flag.hide(for_the_agent)
    })
}

/// Templates often set a variable to nothing, and mean the default by it.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let is_empty = |flag: &clap::Arg| flag.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
    command
        .mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag })
        .mut_subcommands(without_empty_variables)
}
