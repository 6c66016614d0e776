//! Notices another controller that undoes our status writes, and backs off instead of rewriting them at once.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    model::{
        balancer::{Grant, Record},
        service::{Service, ServiceKey, ServiceKind},
    },
    support::backoff::Backoff,
};

/// This many rewrites are repaired without a pause, because they may have been accidents.
const TOLERATED: u32 = 2;
const BACKOFF: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(5 * 60) };
const FORGOTTEN_AFTER: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub struct ContendedServices(BTreeMap<ServiceKey, StatusContention>);

pub struct StatusContention {
    rewrites: u32,
    last: Instant,
    /// What the Service had, in case the other controller erased our record too.
    pub former: Box<[Grant]>,
}

impl ContendedServices {
    pub fn observe(&mut self, old: &Service, new: Option<&Service>, now: Instant) {
        let same = |new: &&Service| new.uid == old.uid && new.kind == ServiceKind::LoadBalancer;
        let Some((before, after)) = old.balancer.as_ref().zip(new.filter(same).and_then(|new| new.balancer.as_ref()))
        else {
            self.0.remove(&old.key);
            return;
        };
        let undone = before.record != Record::None && before.intact && (after.record == Record::None || !after.intact);
        if undone && old.kind == ServiceKind::LoadBalancer {
            let rewrites = self.0.get(&old.key).map_or(0, |contention| contention.rewrites).saturating_add(1);
            self.0.insert(old.key.clone(), StatusContention { rewrites, last: now, former: before.grants().into() });
        }
    }

    pub fn get(&mut self, service: &ServiceKey, now: Instant) -> Option<&StatusContention> {
        if self.0.get(service)?.ends() <= now {
            self.0.remove(service);
        }
        self.0.get(service)
    }
}

impl StatusContention {
    /// When we may write again; unset while the rewrites are still tolerated.
    pub fn backoff_until(&self) -> Option<Instant> {
        Some(self.last + BACKOFF.span(self.rewrites.checked_sub(TOLERATED + 1)?))
    }

    pub fn ends(&self) -> Instant {
        self.last + FORGOTTEN_AFTER
    }
}
