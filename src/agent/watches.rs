//! Starts each watch once, when something first needs it. Only that of the heartbeats ever stops.

use std::collections::BTreeSet;

use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};

use super::background::Background;
use crate::kubernetes::{
    client::Api,
    store::{Kind, Update},
    watch::{Filter, Source, follow},
};

const CHANNEL: usize = 256;

pub struct Watches {
    api: Api,
    namespace: String,
    filter: Filter,
    started: BTreeSet<Kind>,
    sender: mpsc::Sender<Update>,
    relists: watch::Sender<u64>,
    needs_heartbeats: watch::Sender<bool>,
    /// See `Source::with_restores`.
    pub restores: watch::Sender<Instant>,
    pub updates: mpsc::Receiver<Update>,
}

impl Watches {
    pub fn new(api: Api, namespace: String, filter: Filter) -> Self {
        let (sender, updates) = mpsc::channel(CHANNEL);
        let (relists, restores) = (watch::Sender::new(0), watch::Sender::new(Instant::now()));
        let (started, needs_heartbeats) = Default::default();
        Watches { api, namespace, filter, started, sender, relists, needs_heartbeats, restores, updates }
    }

    /// See `Cluster::has_relisted`.
    pub fn relist_services(&self, request: u64) {
        self.relists.send_replace(request);
    }

    pub fn need(&mut self, kind: Kind, background: &mut Background) {
        if self.started.insert(kind) {
            let source = Source::new(kind, &self.namespace, &self.filter).with_restores(self.restores.subscribe());
            let source = match kind {
                Kind::Services => source.with_relists(self.relists.subscribe()),
                Kind::Leases => source.without_heartbeats(&self.namespace),
                _ => source,
            };
            background.keep("a watch", follow(self.api.clone(), source, self.sender.clone()));
        }
    }

    pub fn set_heartbeats_needed(&self, is_needed: bool) {
        self.needs_heartbeats.send_if_modified(|was_needed| std::mem::replace(was_needed, is_needed) != is_needed);
    }

    /// Watches the heartbeats whenever they are needed. When the watch stops, the store is told that there are none.
    pub fn follow_heartbeats(&self, background: &mut Background) {
        const KIND: Kind = Kind::Heartbeats;
        let (api, namespace, filter) = (self.api.clone(), self.namespace.clone(), self.filter.clone());
        let (restores, sender, mut needed) =
            (self.restores.clone(), self.sender.clone(), self.needs_heartbeats.subscribe());
        background.keep("the watch of heartbeats", async move {
            while needed.wait_for(|is_needed| *is_needed).await.is_ok() {
                let source = Source::new(KIND, &namespace, &filter).with_restores(restores.subscribe());
                tokio::select! {
                    () = Box::pin(follow(api.clone(), source, sender.clone())) => return,
                    _ = needed.wait_for(|is_needed| !is_needed) => {}
                }
                for update in [Update::Listing(KIND), Update::Listed(KIND)] {
                    let _ = sender.send(update).await;
                }
            }
        });
    }
}
