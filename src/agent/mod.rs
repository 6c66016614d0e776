//! The agent: one task that owns all state, and joins the stages to the API server, the kernel and the wire.

mod background;
mod heap;
mod journal;
mod leadership;
mod monitoring;
mod pipeline;
mod reporter;
mod start;
mod surroundings;
mod watches;

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use futures::FutureExt;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::info;

use crate::{
    claims,
    cluster::{Change, Kind, Update},
    model::{gateway::Replies, network::LinkIndex, text::printable},
    placement::{Action, Event, Moment},
    signals::Signals,
    wire::Wire,
    worker::{Binding, Notice, OpenPorts, Order, Worker},
};
use background::Background;
use journal::Journal;
use leadership::Leadership;
use monitoring::Monitoring;
use pipeline::Pipeline;
use reporter::Reporter;
pub use start::run;
use surroundings::Fact;
use watches::Watches;

/// Messages taken from one source before the others get their turn.
const BATCH: usize = 128;

struct Agent {
    pipeline: Pipeline,
    watches: Watches,
    facts: mpsc::Receiver<Fact>,
    worker: Worker,
    wire: Wire,
    reporter: Reporter,
    journal: Journal,
    leadership: Leadership,
    monitoring: Monitoring,
    background: Background,
    started: Instant,
    renewal_period: Duration,
    next_renewal: Instant,
}

impl Agent {
    async fn serve(&mut self, mut signals: Signals) -> anyhow::Result<()> {
        let mut updates = Vec::new();
        loop {
            let due = self.advance()?;
            tokio::select! {
                () = signals.stop() => break,
                failure = self.background.failure() => return Err(failure),
                () = pause_until(due) => {}
                () = self.wire.readable() => {}
                notice = self.worker.next() => {
                    self.kernel_says(notice?);
                    self.take_waiting_notices()?;
                }
                question = self.monitoring.next() => {
                    if let Some(question) = question {
                        self.monitoring.answer(question, &self.pipeline, &self.leadership.election);
                    }
                }
                Some(fact) = self.facts.recv() => {
                    self.read_clock();
                    self.pipeline.learn(fact);
                    self.leadership.look_around(&self.pipeline);
                }
                Some(answer) = self.leadership.answers.recv() => self.leadership.answered(answer),
                _ = self.watches.updates.recv_many(&mut updates, BATCH) => {
                    self.read_clock();
                    updates.drain(..).for_each(|update| self.cluster_says(update));
                }
            }
        }
        self.leadership.release(&self.background).await;
        info!("stopping; addresses stay in place for the next agent, and extip cleanup removes them");
        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn advance(&mut self) -> anyhow::Result<Instant> {
        let now = self.read_clock();
        // The worker will say so too, but the frames that wait would be answered first, as if we still held them.
        if now >= self.next_renewal + self.renewal_period * 2 {
            self.pipeline.tell(Event::Expired);
        }
        self.leadership.advance(&mut self.pipeline, &mut self.watches, &mut self.background);
        let Pipeline { placement, now: moment, .. } = &mut self.pipeline;
        let is_due = placement.timer().is_some_and(|due| due <= *moment);
        self.wire.receive(is_due, |link, frame| placement.handle(*moment, Event::Heard(link, frame)));
        placement.advance(*moment);
        while let Some(action) = self.pipeline.placement.next_action() {
            self.act(action)?;
        }
        for address in std::mem::take(&mut self.pipeline.touched) {
            if let Some((link, expires)) = self.pipeline.placement.binding(address) {
                self.worker.order(Order::Adjust(self.binding(address, link, expires)));
            }
        }
        if self.next_renewal <= now {
            self.next_renewal = now + self.renewal_period;
            self.worker.order(Order::Renew);
        }
        let [placement_due, reporter_due] = [self.pipeline.placement.due(), self.reporter.advance(&mut self.pipeline)]
            .map(|due| Some(self.started + due?.since(Moment::default())));
        let monitoring_due = self.monitoring.advance(&self.pipeline, &mut self.leadership.election);
        Ok([placement_due, monitoring_due, self.leadership.due(&self.pipeline), reporter_due]
            .into_iter()
            .flatten()
            .fold(self.next_renewal, Instant::min))
    }

    fn act(&mut self, action: Action) -> anyhow::Result<()> {
        self.monitoring.count(&action);
        match action {
            Action::Bind { address, link, expires } => {
                self.worker.order(Order::Bind(self.binding(address, link, expires)))
            }
            Action::Adjust { address, link, expires } => {
                self.worker.order(Order::Adjust(self.binding(address, link, expires)))
            }
            Action::Unbind(address) => self.worker.order(Order::Unbind(address)),
            Action::Send(link, frame) => {
                if let Some(link) = self.pipeline.placement.network().link(link) {
                    self.wire.send(link, &frame)?;
                }
            }
            Action::Surveyed { address, answered } => {
                self.leadership.surveyed(&self.pipeline.cluster, address, answered)
            }
            news => self.journal.tell(&news, &self.pipeline.claims, &self.pipeline.placement),
        }
        Ok(())
    }

    fn binding(&self, address: IpAddr, link: LinkIndex, expires: bool) -> Binding {
        let Pipeline { cluster, claims, .. } = &self.pipeline;
        if !(self.pipeline.is_synced() && claims.is_claimed(address)) {
            return Binding { address, link, expires, open_ports: OpenPorts::Unchanged, replies: Replies::Unchanged };
        }
        let open_ports = claims::open_ports(cluster, claims, address, |own| self.pipeline.is_own(own));
        let open_ports = open_ports.map_or(OpenPorts::All, OpenPorts::Only);
        Binding { address, link, expires, open_ports, replies: claims::replies(cluster, claims, address) }
    }

    /// An address is announced only once its notice is read, and a whole turn for each would take seconds in all.
    fn take_waiting_notices(&mut self) -> anyhow::Result<()> {
        for _ in 0..BATCH {
            let Some(notice) = self.worker.next().now_or_never() else { break };
            self.kernel_says(notice?);
        }
        Ok(())
    }

    fn kernel_says(&mut self, notice: Notice) {
        self.read_clock();
        match notice {
            Notice::Network(network) => {
                self.wire.close_missing(&network);
                self.pipeline.network_changed(network);
                self.leadership.look_around(&self.pipeline);
            }
            Notice::Bound(address) => self.pipeline.tell(Event::Bound(address)),
            Notice::Failed { address, error } => {
                self.pipeline.tell(Event::BindFailed(address, printable(&error).into()))
            }
            Notice::Lost(address) => self.pipeline.tell(Event::Lost(address)),
            Notice::Load { queued, retries } => self.monitoring.metrics.load(queued, retries),
        }
    }

    fn cluster_says(&mut self, update: Update) {
        self.monitoring.metrics.watched(&update, Instant::now().into_std());
        for change in self.pipeline.cluster.apply(update) {
            match &change {
                Change::Service { key, old } => {
                    if let Some(service) = self.pipeline.cluster.services.get(key) {
                        self.journal.faults(old.as_deref(), service);
                        if service.needs_endpoints() {
                            self.watches.need(Kind::EndpointSlices, &mut self.background);
                        }
                    }
                }
                // A new list may follow a restore of etcd from a backup.
                Change::Settled(Kind::Leases) => self.pipeline.tell(Event::ReportInDoubt),
                _ => {}
            }
            self.pipeline.changed(&change);
            self.leadership.changed(&self.pipeline.cluster, &change);
            self.monitoring.changed(&self.pipeline, &change);
        }
    }

    fn read_clock(&mut self) -> Instant {
        let now = Instant::now();
        self.pipeline.now = Moment::default() + (now - self.started);
        let wall_clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.pipeline.placement.wall_clock = wall_clock.try_into().unwrap_or(u32::MAX);
        now
    }
}

/// A timer that has already run out would still cost a millisecond.
async fn pause_until(due: Instant) {
    if due <= Instant::now() { tokio::task::yield_now().await } else { sleep_until(due).await }
}
