//! Which Services to look at next, and what their owners have already been told.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::Instant,
};

use crate::{
    kubernetes::store::Cluster,
    model::{balancer::Trouble, service::ServiceKey},
};

#[derive(Default)]
pub struct Agenda {
    /// Those that name an address come first, so that no one else is given it; then the oldest.
    next: BTreeSet<(bool, u32, ServiceKey)>,
    later: BTreeSet<(Instant, ServiceKey)>,
    /// Those that lack something that another change could bring.
    unmet: BTreeSet<ServiceKey>,
    retry_unmet: bool,
    told: BTreeMap<ServiceKey, Vec<u64>>,
}

impl Agenda {
    pub fn add(&mut self, cluster: &Cluster, key: &ServiceKey) {
        match cluster.service(key).and_then(|service| service.balancer.as_ref()) {
            Some(balancer) => drop(self.next.insert((balancer.requested().is_empty(), balancer.created, key.clone()))),
            None => self.forget(key),
        }
    }

    pub fn add_at(&mut self, key: &ServiceKey, when: Instant) {
        self.later.insert((when, key.clone()));
    }

    pub fn retry_unmet(&mut self) {
        self.retry_unmet = true;
    }

    pub fn set_unmet(&mut self, key: &ServiceKey, unmet: bool) {
        if unmet {
            self.unmet.insert(key.clone());
        } else {
            self.unmet.remove(key);
        }
    }

    pub fn has_unmet(&self) -> bool {
        !self.unmet.is_empty()
    }

    pub fn pop(&mut self, cluster: &Cluster, now: Instant) -> Option<ServiceKey> {
        if std::mem::take(&mut self.retry_unmet) {
            std::mem::take(&mut self.unmet).iter().for_each(|key| self.add(cluster, key));
        }
        while self.later.first().is_some_and(|(when, _)| *when <= now) {
            let (_, key) = self.later.pop_first()?;
            self.add(cluster, &key);
        }
        self.next.pop_first().map(|(.., key)| key)
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        if !self.next.is_empty() || (self.retry_unmet && self.has_unmet()) {
            return Some(now);
        }
        self.later.first().map(|(when, _)| *when)
    }

    /// Keeps the troubles that are new. One that has passed counts as new again, unless `recurring`.
    pub fn news(&mut self, key: &ServiceKey, mut troubles: Vec<Trouble>, recurring: bool) -> Vec<Trouble> {
        let told = self.told.remove(key).unwrap_or_default();
        let mut current: Vec<_> = troubles.iter().map(fingerprint).collect();
        troubles.retain(|trouble| !told.contains(&fingerprint(trouble)));
        if recurring {
            current = told.into_iter().chain(troubles.iter().map(fingerprint)).collect();
        }
        if !current.is_empty() {
            self.told.insert(key.clone(), current);
        }
        troubles
    }

    pub fn forget(&mut self, key: &ServiceKey) {
        self.unmet.remove(key);
        self.told.remove(key);
    }
}

fn fingerprint(trouble: &Trouble) -> u64 {
    let mut hasher = DefaultHasher::new();
    trouble.hash(&mut hasher);
    hasher.finish()
}
