//! Joins the observer, the metrics and the probes to the rest of the agent.

use std::time::Instant;

use tokio::sync::mpsc;

use super::{Background, Pipeline, Watches, start::Context};
use crate::{
    kubernetes::{
        election::Election,
        store::{Change, Kind},
    },
    model::Name,
    observe::{
        Courier, Observer, View,
        metrics::{Metrics, Snapshot},
        serve::{self, Question, Topic},
    },
    placement::Action,
};

pub struct Monitoring {
    pub metrics: Metrics,
    /// Unset in a dry run, which tells no one anything.
    observer: Option<Observer>,
    courier: Courier,
    questions: mpsc::Receiver<Question>,
}

impl Monitoring {
    pub fn start(context: &Context, background: &mut Background) -> anyhow::Result<Self> {
        let Context { api, namespace, node, flags, events } = context;
        let (dry_run, flags) = (flags.dry_run, &flags.observe);
        let (urls, secret) = (&flags.notify_url, flags.notify_secret_file.clone());
        let courier = Courier::new(background.runtime(), api.clone(), namespace.to_owned(), urls, secret)?;
        let observer = (!dry_run).then(|| {
            Observer::new(node.clone(), events.clone(), flags.annotate_services, urls, flags.notify_on, Instant::now())
        });
        let (questions, server) = serve::listen(flags.listen.address());
        background.keep("--listen", server);
        Ok(Monitoring { metrics: Metrics::default(), observer, courier, questions })
    }

    pub fn start_watches(&self, watches: &mut Watches, background: &mut Background) {
        if self.observer.as_ref().is_some_and(Observer::needs_endpoints) {
            watches.need(Kind::EndpointSlices, background);
        }
    }

    /// Call it after the pipeline has followed the change.
    pub fn changed(&mut self, pipeline: &Pipeline, change: &Change) {
        if let Some(observer) = &mut self.observer {
            looking_at(pipeline, |view| observer.changed(view, change, Instant::now()));
        }
    }

    pub fn count(&mut self, action: &Action) {
        match action {
            Action::Acquired { cause, waited, .. } => self.metrics.acquired(*cause, *waited),
            Action::Conflict { .. } => self.metrics.conflict(),
            _ => {}
        }
    }

    /// Does what is due, and returns when more will be.
    pub fn advance(&mut self, pipeline: &Pipeline, election: &mut Election) -> Option<tokio::time::Instant> {
        let (observer, now) = (self.observer.as_mut()?, Instant::now());
        let turn = looking_at(pipeline, |view| observer.poll(view, election.leads(), now, pipeline.wall_clock));
        if let Some(node) = turn.lost_leader {
            election.suspect(&node, now);
        }
        turn.jobs.into_iter().for_each(|job| self.courier.start(job));
        observer.due().map(Into::into)
    }

    /// Waits for a request, or for the outcome of a job, which it deals with itself. Cancel-safe.
    pub async fn next(&mut self) -> Option<Question> {
        tokio::select! {
            Some(question) = self.questions.recv() => return Some(question),
            Some(done) = self.courier.next() => self.observer.as_mut()?.done(done, Instant::now()),
        }
        None
    }

    pub fn answer(&self, question: Question, pipeline: &Pipeline, election: &Election) {
        let answer = match question.topic {
            Topic::Health => Ok("ok".to_owned()),
            Topic::Readiness if pipeline.is_synced() => Ok("ready".to_owned()),
            Topic::Readiness => Err("waiting for the first lists from the API server".to_owned()),
            Topic::Metrics => Ok(self.metrics.render(&self.snapshot(pipeline, election), Instant::now())),
        };
        question.answer(answer);
    }

    fn snapshot(&self, pipeline: &Pipeline, election: &Election) -> Snapshot {
        let pools = pipeline.cluster.all_pools().filter_map(|pool| Some((&pool.name, pool.status.as_ref()?)));
        Snapshot {
            ready: pipeline.is_synced(),
            leads: election.leads(),
            addresses: pipeline.placement.view().count_by_state(),
            peers_alive: pipeline.placement.view().peers_alive(),
            pools: pools.map(|(name, status)| (name.clone(), status.used as f64, status.free as f64)).collect(),
            webhooks: self.observer.as_ref().map(Observer::deliveries).unwrap_or_default(),
        }
    }
}

fn looking_at<T>(pipeline: &Pipeline, look: impl FnOnce(&View) -> T) -> T {
    let agent_runs = |node: &Name| pipeline.placement.view().agent_runs(node);
    look(&View { cluster: &pipeline.cluster, claims: &pipeline.claims, agent_runs: &agent_runs })
}
