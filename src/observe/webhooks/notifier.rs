//! Queues a notification for each change, on every agent. The leader sends them and stores its progress, and the other
//! agents then drop what it has delivered.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use http::Uri;

use super::{
    post::DeliveryResult,
    progress,
    queue::Before,
    receiver::Receiver,
    subject::{self, Scope, WebhookSubject},
};
use crate::{
    claims::claimed_by,
    model::service::{Service, ServiceKey},
    observe::{
        holdings::{HoldingChange, Holdings, SETTLE},
        job::HttpJob,
        metrics::Deliveries,
        schedule::{Tick, earliest},
        view::ObserverView,
    },
    support::dense::DenseMap,
};

/// Longer than a holder takes to settle, so that a deleted Service's address gets one notice.
const GATHER: Tick = 2 * SETTLE;
/// A quick delivery is stored once, as done, rather than first as under way.
const STORE_AFTER: Tick = 50;
const BETWEEN_STORES: Tick = 250;
const SLOW_STORE_AFTER: Tick = 2_000;

#[derive(Default)]
pub struct Webhooks {
    scope: Scope,
    receivers: Vec<Receiver>,
    /// A digest of the endpoints of each Service that is reported and has any.
    endpoints: DenseMap<ServiceKey, u32>,
    highest_version: u64,
    leads: bool,
    store_due: Option<Tick>,
    /// The earliest time for the next store; `Tick::MAX` while one is in flight.
    store_from: Tick,
}

impl Webhooks {
    pub fn new(urls: &[Uri], scope: Scope) -> Self {
        let mut receivers: Vec<Receiver> = urls.iter().map(|url| Receiver::new(url.clone(), scope)).collect();
        let mut seen = BTreeSet::new();
        receivers.retain(|receiver| seen.insert(receiver.url.to_string()));
        Webhooks { scope, receivers, ..Webhooks::default() }
    }

    /// Queues what has changed since each receiver's queue was last empty. A new receiver gets everything.
    pub fn start(&mut self, view: &ObserverView, holdings: &Holdings, now: Tick) {
        for service in view.cluster.services.values() {
            self.highest_version = self.highest_version.max(service.digests.version);
            self.update_endpoints(view, &service.key);
        }
        let stored = progress::read(view.cluster);
        for Receiver { key, queue, .. } in &mut self.receivers {
            let (at, version) = stored.get(key).map_or((0, 0), |progress| (progress.at, progress.version));
            for (address, holding) in holdings.iter().filter(|(_, holding)| holding.holders.is_some()) {
                if at == 0 || holding.taken_after(view, address, at) {
                    queue.note(&WebhookSubject::Address(address), None, true, now);
                }
            }
            for (node, published) in view.cluster.reports.iter().filter(|_| at > 0) {
                let held = published.report.entries().filter(|entry| entry.status.state.is_held());
                let before = Before { holders: Some(Arc::new(vec![node.clone()])), services: Vec::new() };
                for orphan in held.filter(|entry| !view.claims.is_claimed(entry.address)) {
                    queue.note(&WebhookSubject::Address(orphan.address), Some(&before), true, now);
                }
            }
            let services = view.cluster.services.values().filter(|_| self.scope == Scope::Services);
            for service in services.filter(|service| service.skipped.is_none() && service.digests.version > version) {
                queue.note(&WebhookSubject::Service(service.key.clone()), None, true, now);
            }
        }
        self.follow(view, holdings);
    }

    pub fn service_changed(
        &mut self,
        view: &ObserverView,
        holdings: &Holdings,
        key: &ServiceKey,
        old: Option<&Arc<Service>>,
        now: Tick,
    ) {
        let new = view.cluster.services.get(key);
        if let Some(new) = new.filter(|new| new.digests.version > self.highest_version) {
            self.highest_version = new.digests.version;
            self.store_by(now + SLOW_STORE_AFTER);
        }
        self.update_endpoints(view, key);
        let [old, new] = [old, new].map(|service| service.filter(|service| service.skipped.is_none()));
        let whole = |service: &Arc<Service>| subject::whole(view.cluster, service);
        if self.scope == Scope::Services && old.map(whole) != new.map(whole) {
            let before = old.map(|old| Before { holders: None, services: vec![old.clone()] });
            self.note(&WebhookSubject::Service(key.clone()), before.as_ref(), now + GATHER);
        }
        let [had, has] = [old, new].map(|service| addresses(view, service));
        let same_ports = old.map(|old| subject::ports(old)) == new.map(|new| subject::ports(new));
        for address in had.union(&has).filter(|address| !(same_ports && had.contains(address) && has.contains(address)))
        {
            let Some(mut before) = as_it_is(view, holdings, *address) else { continue };
            before.services.retain(|service| service.key != *key);
            before.services.extend(old.filter(|_| had.contains(address)).cloned());
            self.note(&WebhookSubject::Address(*address), Some(&before), now + GATHER);
        }
    }

    pub fn endpoints_changed(&mut self, view: &ObserverView, holdings: &Holdings, key: &ServiceKey, now: Tick) {
        if !self.update_endpoints(view, key) {
            return;
        }
        let Some(service) = view.cluster.services.get(key) else { return };
        if self.scope == Scope::Services {
            let before = Before { holders: None, services: vec![service.clone()] };
            self.note(&WebhookSubject::Service(key.clone()), Some(&before), now + GATHER);
        }
        for address in addresses(view, Some(service)) {
            if let Some(before) = as_it_is(view, holdings, address) {
                self.note(&WebhookSubject::Address(address), Some(&before), now + GATHER);
            }
        }
    }

    pub fn transition(&mut self, view: &ObserverView, HoldingChange { address, from, to }: &HoldingChange, now: Tick) {
        if from.holders != to.holders {
            let subject = WebhookSubject::Address(*address);
            let services = subject.services(view).into_iter().cloned().collect();
            let before = from.holders.is_some().then(|| Before { holders: from.holders.clone(), services });
            self.note(&subject, before.as_ref(), now);
        }
    }

    /// Drops the notifications that the leader has recorded as delivered.
    pub fn follow(&mut self, view: &ObserverView, holdings: &Holdings) {
        if self.leads {
            return;
        }
        let mut stored = progress::read(view.cluster);
        for receiver in &mut self.receivers {
            receiver.follow(stored.remove(&receiver.key).unwrap_or_default(), view, holdings);
        }
    }

    /// Another agent has led well past `until`, so if it has recorded an empty queue, it has delivered all from before then.
    pub fn sent_by_leader(&mut self, until: Tick) {
        for receiver in self.receivers.iter_mut().filter(|receiver| receiver.progress.idle) {
            receiver.queue.forget_until(until);
        }
    }

    pub fn set_leading(&mut self, leads: bool, view: &ObserverView, holdings: &Holdings, now: Tick) {
        self.follow(view, holdings);
        self.leads = leads;
        self.store_by(now + STORE_AFTER);
    }

    pub fn due(&self) -> Option<Tick> {
        let queues = self.receivers.iter().map(|receiver| receiver.queue.due());
        let store = self.store_due.filter(|_| self.store_from < Tick::MAX).map(|due| due.max(self.store_from));
        earliest(queues.chain([store]))
    }

    /// For the leader only. `clock` is in seconds since 1970.
    pub fn poll(&mut self, view: &ObserverView, holdings: &Holdings, now: Tick, clock: u32) -> Vec<HttpJob> {
        let mut jobs = Vec::new();
        for (index, receiver) in self.receivers.iter_mut().enumerate() {
            let drafts = receiver.poll(view, holdings, now).into_iter();
            jobs.extend(drafts.map(|draft| HttpJob::Post { receiver: index, url: receiver.url.clone(), draft }));
        }
        if !jobs.is_empty() {
            self.store_by(now + STORE_AFTER);
        }
        if self.store_due.take_if(|due| now >= self.store_from.max(*due)).is_some() {
            self.store_from = Tick::MAX;
            for Receiver { progress, queue, .. } in &mut self.receivers {
                progress.idle = queue.len() == 0;
                if progress.idle {
                    (progress.at, progress.version) = (clock, self.highest_version);
                } else {
                    // A notice can also end without an attempt, and then nothing else would say so.
                    self.store_due = Some(now + 5 * SLOW_STORE_AFTER);
                }
            }
            let all = self.receivers.iter().map(|receiver| (receiver.key.clone(), receiver.progress.clone()));
            jobs.push(HttpJob::Store(all.collect()));
        }
        jobs
    }

    pub fn posted(
        &mut self,
        receiver: usize,
        subject: WebhookSubject,
        fingerprint: u64,
        outcome: DeliveryResult,
        now: Tick,
    ) {
        if let Some(receiver) = self.receivers.get_mut(receiver) {
            receiver.finished(subject, fingerprint, outcome, now);
        }
        self.store_by(now);
    }

    pub fn stored(&mut self, succeeded: bool, now: Tick) {
        self.store_from = now + if succeeded { BETWEEN_STORES } else { SLOW_STORE_AFTER };
        if !succeeded {
            self.store_by(now);
        }
    }

    pub fn deliveries(&self) -> Deliveries {
        let all = || self.receivers.iter();
        Deliveries {
            delivered: all().map(|receiver| receiver.delivered).sum(),
            failed: all().map(|receiver| receiver.failed).sum(),
            dropped: all().map(|receiver| receiver.queue.dropped).sum(),
            waiting: all().filter(|_| self.leads).map(|receiver| receiver.queue.len()).sum(),
        }
    }

    fn note(&mut self, subject: &WebhookSubject, before: Option<&Before>, due: Tick) {
        for receiver in &mut self.receivers {
            receiver.queue.note(subject, before, !self.leads, due);
        }
    }

    fn store_by(&mut self, due: Tick) {
        self.store_due = earliest([self.store_due, Some(due)]);
    }

    /// True if the Service is reported and its endpoints differ from those last seen.
    fn update_endpoints(&mut self, view: &ObserverView, key: &ServiceKey) -> bool {
        let reported = view.cluster.service(key).filter(|service| match self.scope {
            Scope::Addresses => claimed_by(service, view.cluster).next().is_some(),
            Scope::Services => service.skipped.is_none(),
        });
        let digest = reported.map_or(0, |_| subject::endpoints(view.cluster, key));
        let last = match reported.filter(|_| digest != 0) {
            Some(service) => self.endpoints.insert(service.key.clone(), digest),
            None => self.endpoints.remove(key),
        };
        reported.is_some() && last.unwrap_or(0) != digest
    }
}

fn addresses(view: &ObserverView, service: Option<&Arc<Service>>) -> BTreeSet<IpAddr> {
    service.into_iter().flat_map(|service| claimed_by(service, view.cluster)).collect()
}

/// `None` if the address is not bound, so that receivers do not know it.
fn as_it_is(view: &ObserverView, holdings: &Holdings, address: IpAddr) -> Option<Before> {
    let holders = holdings.holders(address)?.clone();
    let services = WebhookSubject::Address(address).services(view).into_iter().cloned().collect();
    Some(Before { holders: Some(holders), services })
}
