//! Starts each watch once, when something first needs it.

use std::collections::BTreeSet;

use tokio::sync::mpsc;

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
    pub updates: mpsc::Receiver<Update>,
}

impl Watches {
    pub fn new(api: Api, namespace: String, filter: Filter) -> Self {
        let (sender, updates) = mpsc::channel(CHANNEL);
        Watches { api, namespace, filter, started: BTreeSet::new(), sender, updates }
    }

    pub fn need(&mut self, kind: Kind, background: &mut Background) {
        if self.started.insert(kind) {
            let source = Source::new(kind, &self.namespace, &self.filter);
            background.keep("a watch", follow(self.api.clone(), source, self.sender.clone()));
        }
    }
}
