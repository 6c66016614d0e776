//! Joins the election and the allocator to the API server and to placement's surveys.

use std::{net::IpAddr, time::Instant};

use futures::StreamExt;
use tokio::sync::mpsc;
use tracing::{debug, info, warn};

use super::{Background, Pipeline, Watches, start::Context};
use crate::{
    ipam::{Action, Allocator, Intent, Outcome, Setting, writer},
    kubernetes::{
        client::{Api, ApiError},
        election::{Election, LeaseWrite, Turn, Written, writer::LeaseWriter},
        store::{Change, Cluster, Kind},
    },
    model::{Name, balancer::Record, mac::Mac, pool::PoolStatus},
    observe::events::{Event, Events},
    placement,
    support::text::printable,
};

/// More than the ledger has room for.
const QUEUE: usize = 1_024;
const WRITES_AT_ONCE: usize = 8;

pub struct Leadership {
    pub election: Election,
    pub answers: mpsc::Receiver<Answer>,
    allocator: Allocator,
    /// The Lease has a task of its own, so that it never waits behind statuses.
    lease_writes: mpsc::Sender<LeaseWrite>,
    status_writes: mpsc::Sender<StatusWrite>,
    lease: LeaseWriter,
    events: Events,
    dry_run: bool,
    pool_refusal_logged: bool,
}

pub enum Answer {
    Lease(Written),
    Status(Intent, Outcome),
    Pool(Result<(), ApiError>),
}

enum StatusWrite {
    Service(Intent),
    Pool(Name, PoolStatus, Option<Name>),
}

impl Leadership {
    pub fn start(context: &Context, background: &mut Background) -> Self {
        let Context { api, namespace, node, flags, events } = context;
        let (answer, answers) = mpsc::channel(QUEUE);
        let (lease_writes, lease_inbox) = mpsc::channel(1);
        let (status_writes, status_inbox) = mpsc::channel(QUEUE);
        let lease = LeaseWriter::new(api.clone(), namespace);
        background.keep("the leader's Lease", write_lease(lease.clone(), lease_inbox, answer.clone()));
        background.keep("statuses", write_statuses(api.clone(), status_inbox, answer));

        let setting =
            Setting { node: node.clone(), allowed: flags.allow.iter().copied().collect(), ..Setting::default() };
        Leadership {
            election: Election::new(node.clone(), fastrand::Rng::new()),
            answers,
            allocator: if flags.dry_run { Allocator::rehearsal(setting) } else { Allocator::new(setting) },
            lease_writes,
            status_writes,
            lease,
            events: events.clone(),
            dry_run: flags.dry_run,
            pool_refusal_logged: false,
        }
    }

    pub fn changed(&mut self, cluster: &Cluster, change: &Change) {
        let now = Instant::now();
        self.allocator.changed(cluster, change, now);
        if matches!(change, Change::Leader | Change::Settled(Kind::Leases))
            && cluster.has_listed(Kind::Leases)
            && !self.dry_run
        {
            let turn = self.election.observe(cluster.leader().cloned(), now);
            self.take_turn(turn);
        }
    }

    /// Call it when this node's links or the API server's addresses have changed.
    pub fn look_around(&mut self, pipeline: &Pipeline) {
        self.allocator.set_surroundings(&pipeline.placement.view().network().links, &pipeline.screen.api_server);
    }

    pub fn surveyed(&mut self, cluster: &Cluster, address: IpAddr, answer: Option<Mac>) {
        self.allocator.surveyed(cluster, address, answer);
    }

    pub fn answered(&mut self, answer: Answer) {
        let now = Instant::now();
        match answer {
            Answer::Lease(written) => {
                let turn = self.election.written(written, now);
                self.take_turn(turn);
            }
            Answer::Status(intent, outcome) => self.allocator.written(&intent, outcome, now),
            Answer::Pool(Ok(())) => {}
            Answer::Pool(Err(error)) => {
                self.allocator.pool_write_failed(now);
                if error.is_unavailable() && !std::mem::replace(&mut self.pool_refusal_logged, true) {
                    warn!("cannot write the status of a pool: {error}");
                }
            }
        }
    }

    /// Does what is due. Its surveys are left in placement, which must be advanced next.
    pub fn advance(&mut self, pipeline: &mut Pipeline, watches: &mut Watches, background: &mut Background) {
        if !pipeline.is_synced() {
            return;
        }
        for action in self.allocator.poll(&pipeline.cluster, &mut self.election, Instant::now()) {
            match action {
                Action::Survey { address, interfaces } => {
                    pipeline.tell(placement::Event::CheckAddress(address, interfaces))
                }
                Action::Relist(request) => watches.relist_services(request),
                Action::WatchNamespaces => watches.need(Kind::Namespaces, background),
                // The election has one write under way at most, so there is room.
                Action::WriteLease(write) => drop(self.lease_writes.try_send(write)),
                Action::WriteStatus(intent) => self.write(StatusWrite::Service(intent)),
                Action::WritePool { name, status, ready_since } => {
                    self.write(StatusWrite::Pool(name, status, ready_since))
                }
                Action::Warn { service, trouble } => {
                    let Some(service) = pipeline.cluster.service(&service) else { continue };
                    let message = printable(&trouble.message);
                    // An agent that serves only external IPs meets other controllers' Services all the time.
                    if pipeline.cluster.all_pools().next().is_none() && &*trouble.reason == "NoPool" {
                        debug!("{}: {message}", service.key);
                    } else {
                        warn!("{}: {message}", service.key);
                    }
                    self.events
                        .send(Event::warning(service, &trouble.reason, &message).about(&trouble.reason).unless_told());
                }
            }
        }
    }

    pub fn due(&self, pipeline: &Pipeline) -> Option<tokio::time::Instant> {
        self.allocator.due(&self.election, Instant::now()).filter(|_| pipeline.is_synced()).map(Into::into)
    }

    /// Lets another agent lead at once.
    pub async fn release(&self, background: &Background) {
        if let Some(version) = self.election.releasable() {
            let lease = self.lease.clone();
            let _ = background.run(async move { lease.release(version).await }).await;
        }
    }

    fn take_turn(&mut self, turn: Option<Turn>) {
        match turn {
            Some(Turn::Gained { .. }) => info!("leading: this agent hands out addresses and speaks for the cluster"),
            Some(Turn::Lost) => info!("no longer leading"),
            _ => {}
        }
        turn.into_iter().for_each(|turn| self.allocator.elected(turn));
    }

    fn write(&mut self, write: StatusWrite) {
        if self.dry_run {
            if let StatusWrite::Service(Intent { service, record: record @ Record::Assigned(_), .. }) = write {
                info!("would assign {record} to {service}");
            }
        } else if let Err(full) = self.status_writes.try_send(write) {
            match full.into_inner() {
                StatusWrite::Service(intent) => self.allocator.written(&intent, Outcome::Failed, Instant::now()),
                StatusWrite::Pool(..) => self.allocator.pool_write_failed(Instant::now()),
            }
        }
    }
}

async fn write_lease(mut lease: LeaseWriter, mut writes: mpsc::Receiver<LeaseWrite>, answers: mpsc::Sender<Answer>) {
    while let Some(write) = writes.recv().await {
        let _ = answers.send(Answer::Lease(lease.write(&write).await)).await;
    }
}

async fn write_statuses(api: Api, mut writes: mpsc::Receiver<StatusWrite>, answers: mpsc::Sender<Answer>) {
    let send = async |write| {
        let answer = match write {
            StatusWrite::Service(intent) => match writer::write_status(&api, &intent).await {
                // The allocator learns of that from the watch.
                Outcome::Settled => return,
                failure => Answer::Status(intent, failure),
            },
            StatusWrite::Pool(name, status, since) => {
                Answer::Pool(writer::write_pool(&api, &name, &status, since.as_deref()).await)
            }
        };
        let _ = answers.send(answer).await;
    };
    futures::stream::poll_fn(|context| writes.poll_recv(context)).for_each_concurrent(WRITES_AT_ONCE, send).await;
}
