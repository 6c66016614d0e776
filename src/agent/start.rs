//! Builds the agent from its flags.

use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::{
    background::Background, datapath::Datapath, event_loop::Agent, forwarding, heap, leadership::Leadership,
    monitoring::Monitoring, reporter::Reporter, routing::Routing, saved_state::SavedState, setup::Setup, surroundings,
    watches::Watches,
};
use crate::{
    claims::AddressFilter,
    cli::{AgentFlags, ClusterFlags},
    connections::{FlowThread, Tracker},
    kernel::worker,
    kubernetes::{
        client::Api,
        leases::publisher::{Publisher, heartbeat_period},
        store::Kind,
    },
    model::{Name, connections::KeepConnections, role::Role},
    observe::events::Events,
    placement,
    support::signals::Signals,
};

/// Serves until SIGTERM or SIGINT.
pub fn run(flags: &AgentFlags, cluster: &ClusterFlags) -> anyhow::Result<()> {
    heap::configure();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let signals = Signals::new()?;
        start(flags, cluster).await?.serve(signals).await
    })
}

async fn start(flags: &AgentFlags, cluster: &ClusterFlags) -> anyhow::Result<Agent> {
    let (node, namespace) = (flags.node_name()?, cluster.namespace());
    let mut background = Background::start()?;
    background.keep("the heap", heap::keep_trimmed());
    let access = cluster.agent_access();
    // First, so that a bad kubeconfig ends the agent before it has touched the kernel.
    let api = background.run(async move { Api::new(&access).await }).await??;
    let filter = AddressFilter::new(flags.allow.clone(), flags.mask);
    let mode = if flags.dry_run { KeepConnections::Off } else { flags.keep_connections };
    let flows = FlowThread::new(node.clone(), (mode == KeepConnections::Always).then_some(flags.connections_port))?;
    let (datapath, mut pipeline) =
        Datapath::start(worker_settings(flags), placement_config(flags, &node), filter).await?;
    pipeline.connections = (mode != KeepConnections::Off).then(|| Tracker::new(node.clone(), flows.listener.clone()));
    let saved_state = flags.state_dir.as_ref().map(|dir| SavedState::open(dir, &node, flags.dry_run)).transpose()?;

    let mut watches = Watches::new(api.clone(), namespace.clone(), flags.filter());
    for kind in [Kind::Services, Kind::Nodes, Kind::Leases, Kind::AddressPools, Kind::BgpPeers] {
        watches.need(kind, &mut background);
    }
    watches.follow_heartbeats(&mut background);
    if mode == KeepConnections::Always {
        watches.need(Kind::EndpointSlices, &mut background);
    }
    let (fact_sender, facts) = mpsc::channel(4);
    background.keep("kube-proxy's health", surroundings::follow_proxy(fact_sender.clone()));
    let (listed, endpoints) = watch::channel(None);
    background.keep("the forwarding check", forwarding::follow(api.clone(), endpoints, fact_sender.clone()));
    background.keep("the API server's addresses", surroundings::follow_api_server(api.clone(), listed, fact_sender));
    let publisher = (!flags.dry_run).then(|| Publisher {
        api: api.clone(),
        namespace: namespace.clone(),
        node: node.clone(),
        restores: watches.restores.clone(),
    });
    let reporter = Reporter::start(publisher, heartbeat_period(flags.address_lifetime), &mut background);
    let mut events = Events::default();
    if !flags.dry_run {
        let (handle, sender) = Events::new(api.clone(), node.clone());
        background.keep("Events", sender);
        events = handle;
    }
    let routing = Routing::new(node.clone(), flags.bgp_password_dir.clone(), flags.dry_run);
    let setup = Setup { api, namespace, node, flags, events };
    let monitoring = Monitoring::start(&setup, &mut background)?;
    monitoring.start_watches(&mut watches, &mut background);
    let leadership = Leadership::start(&setup, &mut background);

    Ok(Agent {
        pipeline,
        watches,
        facts,
        datapath,
        flows,
        routing,
        reporter,
        leadership,
        monitoring,
        saved_state,
        background,
    })
}

fn worker_settings(flags: &AgentFlags) -> worker::WorkerSettings {
    worker::WorkerSettings {
        role: Role::Agent,
        reserved: Vec::new(),
        interfaces: flags.iface.clone(),
        mask4: flags.mask,
        mask6: flags.mask6,
        resync: (flags.resync != Duration::ZERO).then_some(flags.resync),
        lifetime: flags.address_lifetime,
        port_guard: flags.port_guard,
        keep_connections: flags.keep_connections,
        gateway_mark: flags.gateway_mark,
        dry_run: flags.dry_run,
    }
}

fn placement_config(flags: &AgentFlags, node: &Name) -> placement::Config {
    placement::Config {
        role: Role::Agent,
        node: node.clone(),
        mode: flags.placement,
        failover_time: flags.failover_time,
        announce_rate: flags.announce_rate,
        heartbeat_period: heartbeat_period(flags.address_lifetime),
        drain_on_cordon: flags.drain_on_cordon,
        passive: flags.dry_run,
    }
}
