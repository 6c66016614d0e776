//! The allocator as every agent has it: idle until the election gives it a tenure.

use std::{net::IpAddr, time::Instant};

use tracing::warn;

use super::{
    inventory::Freed,
    ledger::{Intent, Ledger, Outcome},
    tenure::Tenure,
};
use crate::{
    kubernetes::{
        election::{Election, LeaseWrite, Turn},
        store::{Change, Cluster},
    },
    model::{
        Name,
        address_set::AddressSet,
        balancer::Trouble,
        mac::Mac,
        network::Link,
        pool::PoolStatus,
        service::{Service, ServiceKey},
    },
};

/// What the allocator must know of the agent that it runs in.
#[derive(Default)]
pub struct Setting {
    pub node: Name,
    /// `--allow`; empty for everything.
    pub allowed: AddressSet,
    pub links: Vec<Link>,
    pub api_servers: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Ask the link whether anyone answers for the address, and call `surveyed`.
    Survey {
        address: IpAddr,
        interfaces: Vec<Name>,
    },
    /// List the Services afresh; see `Cluster::has_relisted`.
    Relist(u64),
    WatchNamespaces,
    /// Write the leader's Lease, and give the answer to the election.
    WriteLease(LeaseWrite),
    /// Write a Service's status, and call `written`.
    WriteStatus(Intent),
    /// Write a pool's status, and call `pool_write_failed` if that fails.
    WritePool {
        name: Name,
        status: PoolStatus,
        ready_since: Option<Name>,
    },
    Warn {
        service: ServiceKey,
        trouble: Trouble,
    },
}

pub struct Allocator {
    setting: Setting,
    freed: Freed,
    tenure: Option<Tenure>,
    tenures: u64,
    actions: Vec<Action>,
}

impl Allocator {
    pub fn new(setting: Setting) -> Self {
        Allocator { setting, freed: Freed::default(), tenure: None, tenures: 0, actions: Vec::new() }
    }

    /// An allocator that decides as a leader would, for an agent that only prints the writes.
    pub fn rehearsal(setting: Setting) -> Self {
        Allocator { tenure: Some(Tenure::rehearsal()), ..Allocator::new(setting) }
    }

    pub fn set_surroundings(&mut self, links: &[Link], api_servers: &[IpAddr]) {
        (self.setting.links, self.setting.api_servers) = (links.to_vec(), api_servers.to_vec());
        if let Some(tenure) = &mut self.tenure {
            tenure.network_changed();
        }
    }

    pub fn changed(&mut self, cluster: &Cluster, change: &Change, now: Instant) {
        let mut overflowed = false;
        if let Change::Service { key, old: Some(old) } = change {
            let new = cluster.service(key);
            for address in
                addresses(old).filter(|address| !new.into_iter().flat_map(addresses).any(|kept| kept == *address))
            {
                if cluster.pool_containing(address).is_some() {
                    overflowed |= self.freed.push(address);
                }
            }
        }
        if let Some(tenure) = &mut self.tenure {
            tenure.changed(cluster, change, now);
            if overflowed {
                tenure.loosen(true);
            }
        }
    }

    pub fn elected(&mut self, turn: Turn) {
        match turn {
            Turn::Gained { ledger } => {
                let ledger = Ledger::inherit(&ledger).unwrap_or_else(|error| {
                    warn!("skipping the last leader's ledger, which cannot be read: {error}");
                    Ledger::default()
                });
                self.tenures += 1;
                self.tenure = Some(Tenure::new(self.tenures, ledger));
            }
            Turn::Renewed => {
                let stored = self.tenure.iter_mut().flat_map(|tenure| tenure.ledger.stored());
                self.actions.extend(stored.map(Action::WriteStatus));
            }
            Turn::Lost => self.tenure = None,
        }
    }

    pub fn surveyed(&mut self, cluster: &Cluster, address: IpAddr, answer: Option<Mac>) {
        if let Some(tenure) = &mut self.tenure {
            tenure.surveyed(cluster, address, answer);
        }
    }

    pub fn written(&mut self, intent: &Intent, outcome: Outcome, now: Instant) {
        if let Some(tenure) = &mut self.tenure {
            self.actions.extend(tenure.written(intent, outcome, now));
        }
    }

    pub fn pool_write_failed(&mut self, now: Instant) {
        if let Some(tenure) = &mut self.tenure {
            tenure.pool_write_failed(now);
        }
    }

    /// Does a bounded amount of work. Call it after any other method, and when `due` comes.
    pub fn poll(&mut self, cluster: &Cluster, election: &mut Election, now: Instant) -> Vec<Action> {
        let mut actions = std::mem::take(&mut self.actions);
        let mut urgent = false;
        if let Some(tenure) = &mut self.tenure {
            tenure.poll(cluster, &self.setting, &self.freed, now, &mut actions);
            urgent = tenure.store_due(now).is_some_and(|due| due <= now);
        }
        let ledger = || self.tenure.as_mut().map(|tenure| tenure.ledger.store(now)).unwrap_or_default();
        actions.extend(election.poll(now, urgent, ledger).map(Action::WriteLease));
        actions
    }

    pub fn due(&self, election: &Election, now: Instant) -> Option<Instant> {
        let store = self.tenure.as_ref().filter(|_| election.can_store()).and_then(|tenure| tenure.store_due(now));
        [election.due(), store, self.tenure.as_ref().and_then(|tenure| tenure.due(now))].into_iter().flatten().min()
    }
}

fn addresses(service: &Service) -> impl Iterator<Item = IpAddr> {
    service.balancer.iter().flat_map(|balancer| balancer.addresses()).chain(service.external_ips.iter().copied())
}
