//! What the observer may look at.

use std::net::IpAddr;

use crate::{
    claims::Claims,
    kubernetes::store::Cluster,
    model::{Name, report::Entry},
};

pub struct ObserverView<'a> {
    pub cluster: &'a Cluster,
    pub claims: &'a Claims,
    pub agent_runs: &'a dyn Fn(&Name) -> bool,
}

impl<'a> ObserverView<'a> {
    /// The node's own word on an address, if it holds it.
    pub(super) fn holding(&self, node: &Name, address: IpAddr) -> Option<Entry<'a>> {
        self.cluster.reports.get(node)?.report.holding(address)
    }
}
