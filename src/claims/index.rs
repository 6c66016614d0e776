//! The index from each address to the Services that claim it.

use std::{collections::BTreeSet, net::IpAddr, ops::Bound};

use crate::{
    kubernetes::store::Cluster,
    model::service::{Service, ServiceKey},
    support::dense::DenseSet,
};

#[derive(Debug, Default)]
pub struct Claims(DenseSet<(IpAddr, ServiceKey)>);

impl Claims {
    pub fn of(cluster: &Cluster) -> Self {
        let mut claims = Claims::default();
        for (key, service) in cluster.services.iter() {
            for address in claimed_by(service, cluster) {
                claims.0.insert((address, key.clone()), ());
            }
        }
        claims
    }

    /// Follows one Service from `old` to what the store has now, and returns the addresses of both.
    pub fn update(&mut self, cluster: &Cluster, key: &ServiceKey, old: Option<&Service>) -> Vec<IpAddr> {
        let before: BTreeSet<IpAddr> = old.into_iter().flat_map(|old| claimed_by(old, cluster)).collect();
        let after: BTreeSet<IpAddr> =
            cluster.services.get(key).into_iter().flat_map(|new| claimed_by(new, cluster)).collect();
        for address in before.difference(&after) {
            self.0.remove(&(*address, key.clone()));
        }
        for address in after.difference(&before) {
            self.0.insert((*address, key.clone()), ());
        }
        before.union(&after).copied().collect()
    }

    /// Call it whenever a pool's rules change. Returns the addresses whose claims or rules may have changed too.
    pub fn follow_pools(&mut self, cluster: &Cluster) -> Vec<IpAddr> {
        let mut touched = Vec::new();
        for (key, service) in cluster.services.iter() {
            for address in service.balancer.iter().flat_map(|balancer| balancer.addresses()) {
                if claimed_by(service, cluster).any(|claimed| claimed == address) {
                    self.0.insert((address, key.clone()), ());
                } else if self.0.remove(&(address, key.clone())).is_none() {
                    continue;
                }
                touched.push(address);
            }
        }
        touched
    }

    pub fn claimants(&self, address: IpAddr) -> impl Iterator<Item = &ServiceKey> + Clone {
        let from_here = self.0.iter_from(Bound::Included(&(address, ServiceKey::default())));
        from_here.map_while(move |((claimed, key), ())| (*claimed == address).then_some(key))
    }

    pub fn services<'a>(&'a self, cluster: &'a Cluster, address: IpAddr) -> impl Iterator<Item = &'a Service> + Clone {
        self.claimants(address).filter_map(|key| cluster.services.get(key)).map(|service| &**service)
    }

    pub fn is_claimed(&self, address: IpAddr) -> bool {
        self.claimants(address).next().is_some()
    }

    /// In ascending order, each once.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let mut previous = None;
        self.0.keys().map(|(address, _)| *address).filter(move |address| previous.replace(*address) != Some(*address))
    }
}

/// The addresses that a Service asks us to serve. One may come twice.
pub fn claimed_by<'a>(service: &'a Service, cluster: &'a Cluster) -> impl Iterator<Item = IpAddr> + 'a {
    let all = service.external_ips.iter().copied().chain(cluster.balanced_addresses(service));
    all.filter(|_| service.skipped.is_none())
}
