//! `--annotate-services`: the leader compares each Service's annotations with its current holders and ports, and patches those that differ.

use std::collections::BTreeSet;

use tracing::{debug, warn};

use super::{
    holdings::Holdings,
    schedule::{Schedule, Tick, earliest},
    view::ObserverView,
};
use crate::{
    claims::claimed_by,
    kubernetes::{client::ApiError, manifest::annotations_digest},
    model::{
        service::{Service, ServiceKey},
        uid::Uid,
    },
};

/// Lets a new Service's addresses and endpoints arrive in one write.
const GATHER: Tick = 300;
const BETWEEN_WRITES: Tick = 40;
const AFTER_FAILURE: Tick = 2_000;
const AFTER_REFUSAL: Tick = 30_000;
/// Past this many, going through all Services costs less memory than listing them.
const MOST_LISTED: usize = 1_024;
const CHECKS_PER_TURN: usize = 128;

#[derive(Default)]
pub struct Annotations {
    listed: Schedule<ServiceKey, ()>,
    /// The last Service looked at, while a pass through all of them is under way.
    sweep: Option<ServiceKey>,
    sweep_again: bool,
    writing: bool,
    not_before: Tick,
    warned: bool,
}

#[derive(Debug)]
pub struct Patch {
    pub service: ServiceKey,
    pub uid: Uid,
    pub holders: Option<String>,
    pub ports: Option<String>,
}

impl Annotations {
    pub fn check_all(&mut self) {
        self.sweep_again = self.sweep.is_some();
        self.sweep.get_or_insert_default();
    }

    pub fn check(&mut self, service: &ServiceKey, now: Tick) {
        self.check_at(service.clone(), now + GATHER);
    }

    pub fn due(&self) -> Option<Tick> {
        let due = earliest([self.listed.due(), self.sweep.as_ref().map(|_| 0)]);
        due.filter(|_| !self.writing).map(|due| due.max(self.not_before))
    }

    /// A patch must be answered by `written`.
    pub fn poll(&mut self, view: &ObserverView, holdings: &Holdings, now: Tick) -> Option<Patch> {
        self.due().filter(|due| *due <= now)?;
        let services = std::iter::from_fn(|| self.next(view, now)).take(CHECKS_PER_TURN);
        let patch = services.flatten().find_map(|service| patch(view, holdings, service))?;
        (self.writing, self.not_before) = (true, now + BETWEEN_WRITES);
        Some(patch)
    }

    pub fn written(&mut self, service: ServiceKey, outcome: Result<(), ApiError>, now: Tick) {
        self.writing = false;
        let Err(error) = outcome else { return };
        let refused = matches!(error.code(), Some(400 | 403 | 422));
        if refused && !std::mem::replace(&mut self.warned, true) {
            warn!(%service, "cannot annotate {service}: {error}; allow extip to patch Services, or drop --annotate-services");
        } else {
            debug!(%service, "cannot annotate {service}: {error}");
        }
        // A Service that is gone, or was made anew, is about to come through the watch.
        if !matches!(error.code(), Some(404 | 409)) {
            self.not_before = now + AFTER_FAILURE;
            self.check_at(service, now + if refused { AFTER_REFUSAL } else { AFTER_FAILURE });
        }
    }

    fn check_at(&mut self, service: ServiceKey, due: Tick) {
        if self.listed.len() < MOST_LISTED {
            self.listed.hasten(service, due, ());
        } else {
            self.check_all();
        }
    }

    /// `Some(None)` is a step that found no Service to check, and still counts towards the limit for one turn.
    fn next<'a>(&mut self, view: &ObserverView<'a>, now: Tick) -> Option<Option<&'a Service>> {
        if let Some((key, ..)) = self.listed.pop(now) {
            return Some(view.cluster.service(&key));
        }
        let Some((key, service)) = view.cluster.services.after(self.sweep.as_ref()?) else {
            self.sweep = std::mem::take(&mut self.sweep_again).then(ServiceKey::default);
            return Some(None);
        };
        self.sweep = Some(key.clone());
        // One that the filters leave out may be another installation's.
        Some(service.skipped.is_none().then_some(service))
    }
}

/// `None` if the annotations are already right.
fn patch(view: &ObserverView, holdings: &Holdings, service: &Service) -> Option<Patch> {
    let addresses: BTreeSet<_> = claimed_by(service, view.cluster).collect();
    let holders = joined(addresses.iter().flat_map(|address| {
        let nodes = holdings.holders(*address).into_iter().flat_map(|nodes| nodes.iter());
        nodes.map(move |node| format!("{address}={node}"))
    }));
    let mut ports = BTreeSet::new();
    for port in service.ports.iter().filter(|_| !addresses.is_empty()) {
        let Some(name) = &port.target_name else { continue };
        let resolved = view.cluster.slices_of(&service.key).flat_map(|slice| slice.ports.iter());
        ports.extend(resolved.filter(|(of, _)| *of == port.name).map(|(_, number)| (name, *number)));
    }
    let ports = joined(ports.iter().map(|(name, number)| format!("{name}={number}")));
    let differs = annotations_digest(holders.as_deref(), ports.as_deref()) != service.digests.annotations;
    differs.then(|| Patch { service: service.key.clone(), uid: service.uid.clone(), holders, ports })
}

fn joined(pairs: impl Iterator<Item = String>) -> Option<String> {
    pairs.reduce(|all, pair| all + "," + &pair)
}
