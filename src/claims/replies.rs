//! How the replies of an address are to be routed.

use std::net::IpAddr;

use super::index::Claims;
use crate::{kubernetes::store::Cluster, model::gateway::Replies};

/// An address keeps its gateway when its pool is deleted or has a fault, just as it keeps being served.
pub fn replies(cluster: &Cluster, claims: &Claims, address: IpAddr) -> Replies {
    let mut services = claims.services(cluster, address);
    let Some(pool) = services.clone().find_map(|service| cluster.pool_of(service, address)) else {
        let is_assigned = services.any(|service| cluster.balanced_addresses(service).any(|other| other == address));
        return if is_assigned { Replies::Unchanged } else { Replies::AsTheNodeRoutes };
    };
    match pool.rules.gateway_for(address) {
        Some(gateway) => Replies::Via(gateway),
        None if pool.rules.fault.is_some() => Replies::Unchanged,
        None => Replies::AsTheNodeRoutes,
    }
}
