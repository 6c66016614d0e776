//! The allocator's work for as long as one agent leads.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use super::{
    Action, Setting,
    agenda::Agenda,
    barred,
    choice::Choice,
    inventory::{Freed, Inventory},
    ledger::{Intent, Ledger, Outcome},
    rivals::Rivals,
    sharing::sharing_of,
    troubles,
};
use crate::{
    kubernetes::store::{Change, Cluster, Kind},
    model::{
        mac::Mac,
        service::{Service, ServiceKey},
    },
};

/// The agent's task also runs failover, which must not wait for a long queue of Services.
const VERDICTS_PER_POLL: usize = 64;
const POOL_STATUS_DELAY: Duration = Duration::from_millis(500);
const POOL_STATUS_RETRY: Duration = Duration::from_secs(10);
/// While a Service waits, one address that a stranger answered for is asked about this often.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Tenure {
    pub ledger: Ledger,
    /// Names this tenure's request for a list.
    number: u64,
    view: View,
    inventory: Inventory,
    agenda: Agenda,
    rivals: Rivals,
    /// The inventory follows the store. Unset, it is rebuilt, and every Service looked at again.
    indexed: bool,
    barred_known: bool,
    /// Waiting for a list, so only a change can give us work.
    paused: bool,
    watches_namespaces: bool,
    pool_status_due: Option<Instant>,
    rechecked: Option<(Instant, IpAddr)>,
}

/// Whether the store is known to have all that earlier leaders wrote.
#[derive(Clone, Copy, Default, PartialEq)]
enum View {
    /// Good enough to see that nothing needs writing, which spares most leaders a list.
    #[default]
    Unproven,
    Relisting,
    Fresh,
    /// Nothing will be written.
    Rehearsal,
}

impl Tenure {
    pub fn new(number: u64, ledger: Ledger) -> Self {
        Tenure { number, ledger, ..Tenure::default() }
    }

    pub fn rehearsal() -> Self {
        Tenure { view: View::Rehearsal, ..Tenure::default() }
    }

    pub fn changed(&mut self, cluster: &Cluster, change: &Change, now: Instant) {
        match change {
            Change::Service { key, old } => self.service_changed(cluster, key, old.as_deref(), now),
            Change::Pool { rules_changed: true } => self.indexed = false,
            Change::Pool { .. } => self.recount(now),
            Change::Namespace => self.agenda.retry_unmet(),
            Change::Node(_) => self.network_changed(),
            Change::Report { node, old } => {
                let new = cluster.reports.get(node).map(|published| &published.report.profile.links);
                self.barred_known &= new == old.as_ref().map(|old| &old.profile.links);
            }
            _ => {}
        }
    }

    pub fn network_changed(&mut self) {
        self.barred_known = false;
    }

    /// A freed address may have become available, or with `anywhere`, any address.
    pub fn loosen(&mut self, anywhere: bool) {
        self.inventory.reopen(anywhere);
        self.agenda.retry_unmet();
    }

    pub fn surveyed(&mut self, cluster: &Cluster, address: IpAddr, answer: Option<Mac>) {
        let cancelled = self.ledger.surveyed(address, answer.is_none());
        cancelled.iter().for_each(|key| self.agenda.add(cluster, key));
        let changed = self.inventory.set_answer(address, answer);
        if !cancelled.is_empty() || (changed && answer.is_none()) {
            self.loosen(true);
        }
        // The pools' counts follow at the next poll.
        self.barred_known &= !changed;
    }

    pub fn written(&mut self, intent: &Intent, outcome: Outcome, now: Instant) -> Option<Action> {
        let first = outcome != Outcome::Settled && self.ledger.failed(&intent.service, intent.version, now);
        let Outcome::Refused(error) = outcome else { return None };
        first.then(|| Action::Warn { service: intent.service.clone(), trouble: troubles::refused(&error) })
    }

    pub fn pool_write_failed(&mut self, now: Instant) {
        self.pool_status_due = Some(now + POOL_STATUS_RETRY);
    }

    pub fn store_due(&self, now: Instant) -> Option<Instant> {
        self.ledger.store_due(now).filter(|_| self.view == View::Fresh)
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        let agenda = self.agenda.due(now).filter(|_| self.has_room());
        let stale = (!self.barred_known).then_some(now);
        let dues = [agenda, stale, self.ledger.retry_due(), self.pool_status_due, self.recheck_due(now)];
        dues.into_iter().flatten().min().filter(|_| !self.paused)
    }

    pub fn poll(&mut self, cluster: &Cluster, setting: &Setting, freed: &Freed, now: Instant, out: &mut Vec<Action>) {
        self.paused = !self.catch_up(cluster, out);
        if self.paused {
            return;
        }
        if !std::mem::replace(&mut self.indexed, true) {
            self.inventory.rebuild(cluster, &setting.allowed);
            cluster.services.values().for_each(|service| self.agenda.add(cluster, &service.key));
            self.recount(now);
        }
        if !std::mem::replace(&mut self.barred_known, true) {
            if self.inventory.set_barred(barred::collect(cluster, &setting.node, &setting.links, &setting.api_servers))
            {
                self.loosen(true);
            }
            self.recount(now);
        }
        for _ in 0..VERDICTS_PER_POLL {
            let Some(key) = self.has_room().then(|| self.agenda.pop(cluster, now)).flatten() else { break };
            self.consider(cluster, freed, &key, now, out);
            if self.view == View::Relisting {
                self.paused = true;
                return;
            }
        }
        out.extend(self.ledger.retries(now).into_iter().map(Action::WriteStatus));
        self.recheck(cluster, now, out);
        if self.pool_status_due.take_if(|due| *due <= now).is_some() {
            self.report_pools(cluster, out);
        }
    }

    /// True once all that a verdict rests on has been listed.
    fn catch_up(&mut self, cluster: &Cluster, out: &mut Vec<Action>) -> bool {
        if self.view == View::Unproven && !self.ledger.is_empty() {
            self.relist(out);
        }
        if self.view == View::Relisting && cluster.has_relisted(self.number) {
            self.view = View::Fresh;
            self.indexed = false;
            let inherited: Vec<_> = self.ledger.intents().map(|intent| intent.service.clone()).collect();
            for key in inherited {
                self.ledger.supersede(&key, version(cluster.service(&key)));
            }
        }
        let selects = cluster.all_pools().any(|pool| pool.rules.namespace_selector.is_some());
        if selects && !std::mem::replace(&mut self.watches_namespaces, true) {
            out.push(Action::WatchNamespaces);
        }
        self.view != View::Relisting
            && cluster.has_listed(Kind::Services)
            && !(cluster.is_listing(Kind::Services) || cluster.is_listing(Kind::AddressPools))
            && [Kind::AddressPools, Kind::Nodes].into_iter().all(|kind| cluster.is_settled(kind))
            && (!selects || cluster.is_settled(Kind::Namespaces))
    }

    fn relist(&mut self, out: &mut Vec<Action>) {
        self.view = View::Relisting;
        out.push(Action::Relist(self.number));
    }

    fn service_changed(&mut self, cluster: &Cluster, key: &ServiceKey, old: Option<&Service>, now: Instant) {
        let new = cluster.service(key);
        if let Some(old) = old {
            self.rivals.observe(old, new, now);
            if new.is_none_or(|new| new.uid != old.uid) {
                self.agenda.forget(key);
            }
        }
        let footprint = |service: Option<&Service>| service.map(|it| self.inventory.footprint(it)).unwrap_or_default();
        let (before, after) = (footprint(old), footprint(new));
        // Until the view is fresh, the store may be older than an inherited write instead of newer.
        if matches!(self.view, View::Fresh | View::Rehearsal)
            && let Some(intent) = self.ledger.supersede(key, version(new))
            && intent.record.grants().iter().any(|grant| !after.contains(&grant.address))
        {
            self.loosen(true);
        }
        if !self.indexed {
            return;
        }
        old.into_iter().for_each(|old| self.inventory.remove(old));
        new.into_iter().for_each(|new| self.inventory.add(new));
        if before.iter().any(|address| !after.contains(address))
            || old.into_iter().chain(new).any(|it| sharing_of(it).is_some())
        {
            self.loosen(false);
        }
        if before != after {
            self.recount(now);
        }
        self.agenda.add(cluster, key);
    }

    fn consider(&mut self, cluster: &Cluster, freed: &Freed, key: &ServiceKey, now: Instant, out: &mut Vec<Action>) {
        // A Service with a write under way comes up again when the watch shows the result.
        let Some(service) = cluster.service(key).filter(|_| self.ledger.get(key).is_none()) else { return };
        let Some(balancer) = service.balancer.as_deref() else { return };
        let rivalry = self.rivals.get(key, now);
        let mut choice =
            Choice { service, balancer, cluster, inventory: &mut self.inventory, ledger: &self.ledger, freed };
        let mut verdict = choice.verdict(rivalry.map_or(&[], |rivalry| &rivalry.former));

        let truce = rivalry.and_then(|rivalry| rivalry.truce());
        if truce.is_some() {
            verdict.troubles.push(troubles::contested());
        }
        if let Some(until) = truce.filter(|until| *until > now) {
            verdict.write = None;
            self.agenda.add_at(key, until);
        }
        if let Some(rivalry) = rivalry {
            self.agenda.add_at(key, rivalry.ends());
        }
        let recurring = rivalry.is_some();
        if verdict.write.is_some() && self.view == View::Unproven {
            return self.relist(out);
        }

        self.agenda.set_unmet(key, verdict.unmet);
        let news = self.agenda.news(key, verdict.troubles, recurring);
        out.extend(news.into_iter().map(|trouble| Action::Warn { service: key.clone(), trouble }));
        let Some(record) = verdict.write else { return };
        let intent = Intent { service: key.clone(), version: balancer.version, record };
        if self.view == View::Rehearsal {
            out.push(Action::WriteStatus(intent.clone()));
            verdict.to_survey.clear();
        }
        out.extend(verdict.to_survey.iter().map(|grant| survey(cluster, grant.address, &grant.pool)));
        self.ledger.add(intent, verdict.to_survey.iter().map(|grant| grant.address).collect());
    }

    fn has_room(&self) -> bool {
        !self.ledger.is_full() || self.view == View::Rehearsal
    }

    fn recheck_due(&self, now: Instant) -> Option<Instant> {
        let wanted = self.agenda.has_unmet() && !self.inventory.answered().is_empty();
        wanted.then(|| self.rechecked.map_or(now, |(when, _)| when + RECHECK_EVERY))
    }

    fn recheck(&mut self, cluster: &Cluster, now: Instant, out: &mut Vec<Action>) {
        if self.recheck_due(now).is_none_or(|due| due > now) {
            return;
        }
        let mut answered = self.inventory.answered().keys().copied();
        let next = answered.clone().find(|address| Some(*address) > self.rechecked.map(|(_, last)| last));
        if let Some(address) = next.or_else(|| answered.next()) {
            self.rechecked = Some((now, address));
            out.push(survey(cluster, address, cluster.pool_containing(address).map_or("", |pool| &pool.name)));
        }
    }

    fn recount(&mut self, now: Instant) {
        self.pool_status_due.get_or_insert(now + POOL_STATUS_DELAY);
    }

    fn report_pools(&self, cluster: &Cluster, out: &mut Vec<Action>) {
        for pool in cluster.all_pools() {
            let status = self.inventory.status(pool);
            if pool.status.as_ref() != Some(&status) {
                let same = pool.status.as_ref().is_some_and(|old| old.fault.is_some() == status.fault.is_some());
                out.push(Action::WritePool {
                    name: pool.name.clone(),
                    status,
                    ready_since: pool.ready_since.clone().filter(|_| same),
                });
            }
        }
    }
}

fn version(service: Option<&Service>) -> Option<u64> {
    Some(service?.balancer.as_ref()?.version)
}

fn survey(cluster: &Cluster, address: IpAddr, pool: &str) -> Action {
    Action::Survey {
        address,
        interfaces: cluster.pool(pool).map(|pool| pool.rules.interfaces.clone()).unwrap_or_default(),
    }
}
