//! Starts each watch once, when something first needs it.

use std::collections::BTreeSet;

use tokio::sync::{mpsc, watch};

use super::background::Background;
use crate::{
    api::Api,
    cluster::{Kind, Update},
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
    pub updates: mpsc::Receiver<Update>,
}

impl Watches {
    pub fn new(api: Api, namespace: String, filter: Filter) -> Self {
        let (sender, updates) = mpsc::channel(CHANNEL);
        Watches { api, namespace, filter, started: BTreeSet::new(), sender, relists: watch::Sender::new(0), updates }
    }

    /// See `Cluster::has_relisted`.
    pub fn relist_services(&self, request: u64) {
        self.relists.send_replace(request);
    }

    pub fn need(&mut self, kind: Kind, background: &mut Background) {
        if self.started.insert(kind) {
            let mut source = Source::new(kind, &self.namespace, &self.filter);
            if kind == Kind::Services {
                source = source.with_relists(self.relists.subscribe());
            }
            background.keep("a watch", follow(self.api.clone(), source, self.sender.clone()));
        }
    }
}
