//! Builds the agent from its flags.

use std::time::Duration;

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tracing::info;

use super::{
    background::Background, event_loop::Agent, forwarding, heap, journal::Journal, leadership::Leadership,
    monitoring::Monitoring, pipeline::Pipeline, reporter::Reporter, setup::Setup, surroundings, turn::Turns,
    watches::Watches,
};
use crate::{
    claims::AddressFilter,
    cli::{AgentFlags, ClusterFlags},
    kernel::{
        packet::PacketSockets,
        worker::{self, Worker},
    },
    kubernetes::{
        client::Api,
        leases::publisher::{Publisher, heartbeat_period},
        store::Kind,
    },
    model::Name,
    observe::events::Events,
    placement::{self, Event, Placement},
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
    let (worker, network, found) = Worker::start(worker_settings(flags)).await?;
    let only_routed_links =
        !flags.iface.is_empty() && network.links.iter().all(|link| !link.named || link.mac.is_none());
    if !flags.dry_run && !only_routed_links {
        PacketSockets::check_permission()?;
    }
    let mut background = Background::start()?;
    background.keep("the heap", heap::keep_trimmed());
    let access = cluster.access();
    let api = background.run(async move { Api::new(&access).await }).await??;
    info!(%node, "extip {} on {node}, with {} of its addresses already in place", env!("CARGO_PKG_VERSION"), found.len());

    let placement = Placement::new(placement_config(flags, &node));
    let mut pipeline = Pipeline::new(node.clone(), placement, AddressFilter::new(flags.allow.clone(), flags.mask));
    pipeline.network_changed(network);
    for worker::Found { address, link, expires } in found {
        pipeline.tell(Event::Found { address, link, expires });
    }

    let mut watches = Watches::new(api.clone(), namespace.clone(), flags.filter());
    for kind in [Kind::Services, Kind::Nodes, Kind::Leases, Kind::AddressPools] {
        watches.need(kind, &mut background);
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
    let setup = Setup { api, namespace, node, flags, events };
    let monitoring = Monitoring::start(&setup, &mut background)?;
    monitoring.start_watches(&mut watches, &mut background);
    let leadership = Leadership::start(&setup, &mut background);

    Ok(Agent {
        pipeline,
        watches,
        facts,
        worker,
        sockets: PacketSockets::default(),
        reporter,
        journal: Journal::new(flags.dry_run, flags.iface.clone()),
        leadership,
        monitoring,
        background,
        started: Instant::now(),
        turns: Turns::new(flags.address_lifetime, heartbeat_period(flags.address_lifetime)),
    })
}

fn worker_settings(flags: &AgentFlags) -> worker::WorkerSettings {
    worker::WorkerSettings {
        interfaces: flags.iface.clone(),
        mask4: flags.mask,
        mask6: flags.mask6,
        resync: (flags.resync != Duration::ZERO).then_some(flags.resync),
        lifetime: flags.address_lifetime,
        port_guard: flags.port_guard,
        gateway_mark: flags.gateway_mark,
        dry_run: flags.dry_run,
    }
}

fn placement_config(flags: &AgentFlags, node: &Name) -> placement::Config {
    placement::Config {
        node: node.clone(),
        mode: flags.placement,
        failover_time: flags.failover_time,
        announce_rate: flags.announce_rate,
        heartbeat_period: heartbeat_period(flags.address_lifetime),
        passive: flags.dry_run,
    }
}
