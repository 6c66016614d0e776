//! Looks up pools, and the addresses that Services have from them.

use std::net::IpAddr;

use super::cluster::Cluster;
use crate::model::{
    balancer::{Balancer, Class},
    pool::Pool,
    service::{Service, ServiceKind},
};

impl Cluster {
    /// The LoadBalancer addresses that are ours to bind: those that we assigned, and those in our pools.
    pub fn balanced_addresses<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = IpAddr> + 'a {
        let ours = |balancer: &&Balancer| service.kind == ServiceKind::LoadBalancer && balancer.class != Class::Other;
        service.balancer.as_deref().filter(ours).into_iter().flat_map(|balancer| {
            let pooled = balancer.strays.iter().copied().filter(|stray| self.pool_containing(*stray).is_some());
            balancer.grants().iter().map(|grant| grant.address).chain(pooled)
        })
    }

    /// The pool whose rules apply to one of a Service's LoadBalancer addresses.
    ///
    /// That is the one that it came from, even if it has shrunk, unless another pool has the address now.
    pub fn pool_of(&self, service: &Service, address: IpAddr) -> Option<&Pool> {
        let balancer = service.balancer.as_ref()?;
        balancer.addresses().find(|other| *other == address)?;
        let grant = balancer.grants().iter().find(|grant| grant.address == address);
        let origin = grant.and_then(|grant| self.pool(&grant.pool));
        origin.filter(|pool| pool.rules.contains(address)).or_else(|| self.pool_containing(address)).or(origin)
    }

    /// The first by name, where pools overlap.
    pub fn pool_containing(&self, address: IpAddr) -> Option<&Pool> {
        self.all_pools().find(|pool| pool.rules.contains(address))
    }

    pub fn pool(&self, name: &str) -> Option<&Pool> {
        self.pools.get(name).map(|pool| &**pool)
    }

    pub fn all_pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values().map(|pool| &**pool)
    }
}
