//! The one task that owns all of the agent's state. It waits for any input, and then takes a turn.

use std::{
    cell::RefCell,
    time::{Duration, SystemTime},
};

use futures::FutureExt;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::info;

use super::{
    background::Background,
    journal::Journal,
    leadership::Leadership,
    monitoring::Monitoring,
    pipeline::Pipeline,
    reporter::Reporter,
    surroundings::Fact,
    turn::{Output, Turns},
    watches::Watches,
};
use crate::{
    kernel::{
        packet::PacketSockets,
        worker::{Worker, WorkerUpdate},
    },
    kubernetes::store::{Change, Kind, Update},
    placement::{Action, Moment},
    support::signals::Signals,
};

/// Messages taken from one source before the others get their turn.
const BATCH: usize = 128;
/// Updates of large Services end a batch early, after this long.
const BATCH_TIME: Duration = Duration::from_millis(5);

pub struct Agent {
    pub pipeline: Pipeline,
    pub watches: Watches,
    pub facts: mpsc::Receiver<Fact>,
    pub worker: Worker,
    pub sockets: PacketSockets,
    pub reporter: Reporter,
    pub journal: Journal,
    pub leadership: Leadership,
    pub monitoring: Monitoring,
    pub background: Background,
    pub started: Instant,
    pub turns: Turns,
}

impl Agent {
    pub async fn serve(&mut self, mut signals: Signals) -> anyhow::Result<()> {
        loop {
            let due = self.advance()?;
            tokio::select! {
                () = signals.stop() => break,
                failure = self.background.failure() => return Err(failure),
                () = pause_until(due) => {}
                () = self.sockets.readable() => {}
                update = self.worker.next() => {
                    self.kernel_changed(update?);
                    self.take_worker_updates()?;
                }
                request = self.monitoring.next() => {
                    if let Some(request) = request {
                        self.monitoring.answer(request, &self.pipeline, self.leadership.leads());
                    }
                }
                Some(fact) = self.facts.recv() => {
                    self.read_clock();
                    self.pipeline.learn(fact);
                    self.leadership.network_changed(&self.pipeline);
                }
                Some(answer) = self.leadership.answers.recv() => self.leadership.answered(answer),
                Some(update) = self.watches.updates.recv() => self.take_updates(update),
            }
        }
        self.leadership.release(&self.background).await;
        info!("stopping; addresses stay in place for the next agent, and extip cleanup removes them");
        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn advance(&mut self) -> anyhow::Result<Instant> {
        self.read_clock();
        self.leadership.advance(&mut self.pipeline, &mut self.watches, &mut self.background);
        let (sockets, mut sent) = (RefCell::new(&mut self.sockets), Ok(()));
        let receive = |thorough, heard: &mut dyn FnMut(_, _)| sockets.borrow().receive(thorough, heard);
        let due = self.turns.run(&mut self.pipeline, receive, |pipeline, output| match output {
            Output::Order(order) => self.worker.order(order),
            Output::Send(link, frame) => {
                if let (Ok(()), Some(link)) = (&sent, pipeline.placement.view().network().link(link)) {
                    sent = sockets.borrow_mut().send(link, &frame);
                }
            }
            Output::Report(report) => self.reporter.report(&report),
            Output::Heartbeat(departed) => self.reporter.heartbeat(departed),
            Output::News(Action::AddressChecked { address, replier }) => {
                self.leadership.address_checked(&pipeline.cluster, address, replier)
            }
            Output::News(news) => {
                self.monitoring.count(&news);
                self.journal.log(&news, pipeline);
            }
        });
        sent?;
        let others =
            [self.monitoring.advance(&self.pipeline, self.leadership.leads()), self.leadership.due(&self.pipeline)];
        Ok(others.into_iter().flatten().fold(self.started + due.since(Moment::START), Instant::min))
    }

    /// An address is announced only once the worker has said that it is bound, and a whole turn for each would take seconds in all.
    fn take_worker_updates(&mut self) -> anyhow::Result<()> {
        for _ in 0..BATCH {
            let Some(update) = self.worker.next().now_or_never() else { break };
            self.kernel_changed(update?);
        }
        Ok(())
    }

    fn kernel_changed(&mut self, update: WorkerUpdate) {
        self.read_clock();
        let is_network = matches!(update, WorkerUpdate::Network(_));
        if let WorkerUpdate::Load { queued, retries } = update {
            self.monitoring.metrics.load(queued, retries);
        }
        self.pipeline.kernel_changed(update);
        if is_network {
            self.sockets.close_missing(self.pipeline.placement.view().network());
            self.leadership.network_changed(&self.pipeline);
        }
    }

    fn take_updates(&mut self, first: Update) {
        self.read_clock();
        let deadline = Instant::now() + BATCH_TIME;
        self.cluster_changed(first);
        for _ in (1..BATCH).take_while(|_| Instant::now() < deadline) {
            let Ok(update) = self.watches.updates.try_recv() else { break };
            self.cluster_changed(update);
        }
    }

    fn cluster_changed(&mut self, update: Update) {
        self.monitoring.metrics.watched(&update, Instant::now().into_std());
        for change in self.pipeline.cluster.apply(update) {
            if let Change::Service { key, old } = &change
                && let Some(service) = self.pipeline.cluster.services.get(key)
            {
                self.journal.log_faults(old.as_deref(), service);
                if service.needs_endpoints() {
                    self.watches.need(Kind::EndpointSlices, &mut self.background);
                }
            }
            self.pipeline.changed(&change);
            self.leadership.changed(&self.pipeline.cluster, &change);
            self.monitoring.changed(&self.pipeline, &change);
        }
    }

    fn read_clock(&mut self) {
        self.pipeline.now = Moment::START + self.started.elapsed();
        let wall_clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.pipeline.wall_clock = wall_clock.try_into().unwrap_or(u32::MAX);
        self.pipeline.placement.set_wall_clock(self.pipeline.wall_clock);
    }
}

/// A timer that has already run out would still cost a millisecond.
async fn pause_until(due: Instant) {
    if due <= Instant::now() { tokio::task::yield_now().await } else { sleep_until(due).await }
}
