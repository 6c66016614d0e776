//! The one task that owns all of the agent's state. It waits for any input, and then takes a turn.

use std::time::Duration;

use tokio::{sync::mpsc, time::Instant};
use tracing::{info, warn};

use super::{
    background::Background, datapath::Datapath, leadership::Leadership, monitoring::Monitoring, pipeline::Pipeline,
    reporter::Reporter, routing::Routing, saved_state::SavedState, stopping::Stopping, surroundings::Fact,
    turn::Output, watches::Watches,
};
use crate::{
    connections::FlowThread,
    kubernetes::store::{Change, Kind, Update},
    placement::{Action, Event},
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
    pub datapath: Datapath,
    pub flows: FlowThread,
    pub routing: Routing,
    pub reporter: Reporter,
    pub leadership: Leadership,
    pub monitoring: Monitoring,
    pub saved_state: Option<SavedState>,
    pub background: Background,
}

impl Agent {
    pub async fn serve(&mut self, mut signals: Signals) -> anyhow::Result<()> {
        let mut stopping: Option<Stopping> = None;
        loop {
            let mut due = self.advance()?;
            if let Some(stopping) = &mut stopping {
                let exit_at = stopping.exit_at(self.pipeline.placement.view(), self.datapath.worker_is_busy);
                if exit_at <= Instant::now() {
                    break;
                }
                due = due.min(exit_at);
            }
            tokio::select! {
                () = signals.stop() => {
                    stopping.get_or_insert_with(|| Stopping::begin(self.pipeline.placement.view()));
                }
                failure = self.background.failure() => return Err(failure),
                update = self.datapath.wait(due) => {
                    if self.datapath.kernel_changed(update?, &mut self.pipeline, &mut self.monitoring.metrics)? {
                        self.leadership.network_changed(&self.pipeline);
                        self.routing.network_changed(self.pipeline.placement.view());
                    }
                }
                request = self.monitoring.next() => {
                    if let Some(request) = request {
                        self.monitoring.answer(request, &self.pipeline, self.leadership.leads(), self.flows.totals());
                    }
                }
                Some(fact) = self.facts.recv() => {
                    self.datapath.read_clock(&mut self.pipeline);
                    self.pipeline.learn(fact);
                    self.leadership.network_changed(&self.pipeline);
                }
                counts = self.flows.next_counts() => {
                    self.datapath.read_clock(&mut self.pipeline);
                    if let Some(tracker) = &mut self.pipeline.connections {
                        tracker.counted(counts?, self.pipeline.now);
                    }
                }
                sessions = self.routing.next_sessions() => {
                    self.datapath.read_clock(&mut self.pipeline);
                    self.pipeline.tell(Event::Sessions(sessions?));
                }
                Some(answer) = self.leadership.answers.recv() => self.leadership.answered(answer),
                Some(update) = self.watches.updates.recv() => self.take_updates(update),
            }
        }
        self.routing.stop(self.pipeline.placement.view());
        self.leadership.release(&self.background).await;
        self.saved_state.take().into_iter().for_each(|state| state.close(&mut self.pipeline));
        let placement = self.pipeline.placement.view();
        match (placement.is_shutting_down(), placement.holds_any()) {
            (true, false) => info!("stopping; the node is shutting down, and holds no address any more"),
            (true, true) => warn!("stopping; the node is shutting down with addresses that no other node has taken"),
            (false, _) => info!("stopping; addresses stay in place for the next agent, and extip cleanup removes them"),
        }
        Ok(())
    }

    /// Does all that is due, and returns when more will be.
    fn advance(&mut self) -> anyhow::Result<Instant> {
        self.datapath.read_clock(&mut self.pipeline);
        self.leadership.advance(&mut self.pipeline, &mut self.watches, &mut self.background);
        self.pipeline.heartbeats.set_leading(self.leadership.leads());
        self.watches.set_heartbeats_needed(self.pipeline.needs_heartbeats());
        let due =
            self.datapath.turn(&mut self.pipeline, &mut self.monitoring.metrics, |pipeline, output| match output {
                Output::Report(report) => self.reporter.report(&report),
                Output::Heartbeat(departed) => self.reporter.heartbeat(departed),
                Output::Summary(summary) => self.reporter.summary(summary),
                Output::News(Action::AddressChecked { address, replier }) => {
                    self.leadership.address_checked(&pipeline.cluster, address, replier)
                }
                Output::News(Action::Changed { address, status, .. }) => {
                    self.routing.status_changed(address, status.as_deref())
                }
                _ => {}
            })?;
        self.routing.advance(&mut self.pipeline)?;
        if let Some(tracker) = &mut self.pipeline.connections {
            self.flows.tell(tracker.take_directory_changes())?;
        }
        let saving = self.saved_state.as_mut().and_then(|state| state.advance(&mut self.pipeline));
        let others = [
            self.monitoring.advance(&self.pipeline, self.leadership.leads()),
            self.leadership.due(&self.pipeline),
            saving.map(|moment| self.datapath.instant_of(moment)),
        ];
        Ok(others.into_iter().flatten().fold(due, Instant::min))
    }

    fn take_updates(&mut self, first: Update) {
        self.datapath.read_clock(&mut self.pipeline);
        let deadline = Instant::now() + BATCH_TIME;
        self.cluster_changed(first);
        for _ in (1..BATCH).take_while(|_| Instant::now() < deadline) {
            let Ok(update) = self.watches.updates.try_recv() else { break };
            self.cluster_changed(update);
        }
    }

    fn cluster_changed(&mut self, update: Update) {
        self.monitoring.metrics.watched(&update, Instant::now().into_std());
        let now = self.pipeline.now;
        self.saved_state.iter_mut().for_each(|state| state.received(&update, now));
        for change in self.pipeline.cluster.apply(update) {
            self.saved_state.iter_mut().for_each(|state| state.changed(&change, now));
            if let Change::Service { key, old } = &change
                && let Some(service) = self.pipeline.cluster.services.get(key)
            {
                self.datapath.journal.log_faults(old.as_deref(), service);
                if service.needs_endpoints() {
                    self.watches.need(Kind::EndpointSlices, &mut self.background);
                }
            }
            self.pipeline.changed(&change);
            self.leadership.changed(&self.pipeline.cluster, &change);
            self.monitoring.changed(&self.pipeline, &change);
        }
    }
}
