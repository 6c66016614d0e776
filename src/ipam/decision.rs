//! Decides what one Service's status should say. It changes an address only at the owner's request, or if one that
//! was just picked is a foreign host's.

use std::net::IpAddr;

use super::{choice::Choice, excluded::Exclusion, troubles};
use crate::model::{
    address_set::Family,
    balancer::{Class, Grant, Record, Stack, Trouble},
    pool::Pool,
    service::ServiceKind,
};

#[derive(Default)]
pub struct StatusDecision {
    /// The record to write; unset if the status is right as it is.
    pub write: Option<Record>,
    /// New addresses that another machine might answer for.
    pub to_check: Vec<Grant>,
    pub troubles: Vec<Trouble>,
    /// Its request is not met, so it is decided again when an address is freed or a pool changes.
    pub unmet: bool,
}

impl Choice<'_> {
    /// `former` is what the Service had before another controller erased our record.
    pub fn decide(&mut self, former: &[Grant]) -> StatusDecision {
        let mut decision = StatusDecision::default();
        let record = if self.service.kind != ServiceKind::LoadBalancer {
            Record::None
        } else if self.balancer.class == Class::Other || self.service.skipped.is_some() {
            return decision;
        } else {
            self.right_record(former, &mut decision)
        };
        let ingress_wrong = !record.grants().is_empty() && !self.balancer.intact;
        decision.write = (record != self.balancer.record || ingress_wrong).then_some(record);
        decision
    }

    fn right_record(&mut self, former: &[Grant], decision: &mut StatusDecision) -> Record {
        let balancer = self.balancer;
        // Without a pool, a Service that does not name us may well be another controller's.
        let in_charge = balancer.class == Class::Ours || self.cluster.all_pools().next().is_some();
        if balancer.strays.iter().any(|stray| self.is_a_nodes(*stray)) {
            decision.troubles.push(troubles::service_lb());
        }

        let mut own = balancer.grants().to_vec();
        if own.is_empty() {
            own.extend(former.iter().filter(|grant| self.conflicting_grantee(grant.address).is_none()).cloned());
        }
        if own.is_empty() {
            if let Some(foreign) = self.foreign_status() {
                decision.troubles.extend(in_charge.then_some(foreign));
                decision.unmet = true;
                return Record::None;
            }
            own.extend(balancer.strays.iter().filter_map(|stray| self.adopt(*stray)));
        }

        let mut grants = match self.wanted(&own, decision) {
            Ok(grants) => grants,
            Err(unmet) if own.is_empty() => {
                decision.unmet = true;
                decision.troubles.push(unmet.clone());
                return if in_charge && balancer.intact { Record::Waiting(unmet.into()) } else { Record::None };
            }
            Err(unmet) => {
                decision.unmet = true;
                decision.troubles.push(troubles::keeping(unmet, &own));
                own.clone()
            }
        };
        for given_up in own.iter().filter(|old| grants.iter().all(|grant| grant.address != old.address)) {
            let host = self.provisional.foreign_host(given_up.address);
            decision.troubles.extend(host.map(|host| troubles::replaced(given_up.address, host)));
        }
        for grant in &mut grants {
            if own.iter().any(|kept| kept.address == grant.address) {
                self.review(grant, decision);
            } else if self.inventory.holders(grant.address).next().is_none() {
                decision.to_check.push(grant.clone());
            }
        }
        Record::Assigned(grants.into())
    }

    /// All the addresses that the Service should have, or the first obstacle.
    fn wanted(&mut self, own: &[Grant], decision: &mut StatusDecision) -> Result<Vec<Grant>, Trouble> {
        let balancer = self.balancer;
        if let Some(fault) = balancer.request.as_ref().and_then(|request| request.fault.as_ref()) {
            return Err(troubles::invalid(fault));
        }
        let served = |address: &&IpAddr| balancer.families.iter().any(|family| family == Family::of(**address));
        if let Some(odd) = balancer.requested().iter().find(|address| !served(address)) {
            let family = Family::of(*odd).name();
            return Err(troubles::family(format!("{odd} is of the family {family}, which spec.ipFamilies lacks")));
        }

        let mut grants: Vec<Grant> = Vec::new();
        let mut missing = None;
        for family in balancer.families.iter() {
            let before = grants.len();
            for address in balancer.requested().iter().filter(|address| Family::of(**address) == family) {
                let kept = own.iter().find(|grant| grant.address == *address);
                grants.push(kept.map_or_else(|| self.claim(*address), |kept| Ok(kept.clone()))?);
            }
            let of_family = || own.iter().filter(|grant| Family::of(grant.address) == family);
            if grants.len() == before {
                let stays = |grant: &&Grant| {
                    !self.asks_to_leave(grant) && self.provisional.foreign_host(grant.address).is_none()
                };
                grants.extend(of_family().filter(stays).cloned());
            }
            if grants.len() == before {
                let beside = grants.first().or(own.first()).map(|grant| grant.pool.clone());
                match self.pick(family, beside.as_ref()) {
                    Ok(grant) => grants.push(grant),
                    Err(unmet) if balancer.families.stack == Stack::PreferDual => missing = missing.or(Some(unmet)),
                    Err(unmet) => return Err(unmet),
                }
            }
        }
        decision.unmet |= missing.is_some();
        missing.filter(|_| grants.is_empty()).map_or(Ok(grants), Err)
    }

    /// True if the Service now names another pool. Editing its current pool never moves it.
    fn asks_to_leave(&self, grant: &Grant) -> bool {
        self.balancer.requested_pool().is_some_and(|name| {
            *name != grant.pool && !self.cluster.pool(name).is_some_and(|pool| pool.rules.contains(grant.address))
        })
    }

    /// Warns about problems with an address that the Service keeps, and records the pool that has the address now.
    fn review(&self, grant: &mut Grant, decision: &mut StatusDecision) {
        let address = grant.address;
        if let Some((other, clash)) = self.conflicting_grantee(address) {
            decision.troubles.push(troubles::sharing_broken(address, &other.key, clash));
            decision.unmet = true;
        }
        let has_it = |pool: &&Pool| pool.rules.contains(address);
        let requested = self.balancer.requested_pool();
        let named = [requested, Some(&grant.pool)]
            .into_iter()
            .flatten()
            .find_map(|name| self.cluster.pool(name).filter(has_it));
        if let Some(pool) = named {
            *grant = Grant::new(address, pool);
        } else {
            let successor = self.cluster.pool_containing(address);
            decision.troubles.push(troubles::left_its_pool(grant, successor.map(|pool| &*pool.name)));
            // A new name would make the unchanged request look like a request for another pool.
            if let Some(pool) = successor.filter(|_| requested != Some(&grant.pool)) {
                *grant = Grant::new(address, pool);
            }
        }
    }

    /// Another controller's address is left in place, as its pool may be about to be created.
    fn foreign_status(&self) -> Option<Trouble> {
        let balancer = self.balancer;
        if balancer.class == Class::Ours || balancer.requested_pool().is_some() || !balancer.requested().is_empty() {
            return None;
        }
        let pooled = |stray: IpAddr| self.cluster.pool_containing(stray).is_some();
        let foreign = balancer.strays.iter().copied().find(|stray| !pooled(*stray) && !self.is_a_nodes(*stray));
        (foreign.is_some() || balancer.proxied).then(|| troubles::foreign(foreign))
    }

    fn adopt(&self, address: IpAddr) -> Option<Grant> {
        let pool = self.cluster.pool_containing(address)?;
        // The controller that we replace may still have it on an interface.
        let excluded = self
            .inventory
            .excluded()
            .get(&address)
            .is_some_and(|exclusion| !matches!(exclusion, Exclusion::Interface(_)));
        (!excluded && self.conflicting_grantee(address).is_none()).then(|| Grant::new(address, pool))
    }

    fn is_a_nodes(&self, address: IpAddr) -> bool {
        matches!(self.inventory.excluded().get(&address), Some(Exclusion::Node(_)))
    }
}
