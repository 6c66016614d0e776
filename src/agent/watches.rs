//! Starts each watch once, when something first needs it.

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
    /// See `Source::with_restores`.
    pub restores: watch::Sender<Instant>,
    pub updates: mpsc::Receiver<Update>,
}

impl Watches {
    pub fn new(api: Api, namespace: String, filter: Filter) -> Self {
        let (sender, updates) = mpsc::channel(CHANNEL);
        let (relists, restores) = (watch::Sender::new(0), watch::Sender::new(Instant::now()));
        Watches { api, namespace, filter, started: BTreeSet::new(), sender, relists, restores, updates }
    }

    /// See `Cluster::has_relisted`.
    pub fn relist_services(&self, request: u64) {
        self.relists.send_replace(request);
    }

    pub fn need(&mut self, kind: Kind, background: &mut Background) {
        if self.started.insert(kind) {
            let mut source = Source::new(kind, &self.namespace, &self.filter).with_restores(self.restores.subscribe());
            if kind == Kind::Services {
                source = source.with_relists(self.relists.subscribe());
            }
            background.keep("a watch", follow(self.api.clone(), source, self.sender.clone()));
        }
    }
}
