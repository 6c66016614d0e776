//! What the observer may look at.

use std::net::IpAddr;

use super::holdings::Standing;
use crate::{
    claims::Claims,
    kubernetes::store::Cluster,
    model::{Name, report::Entry, state::Cause},
};

pub struct View<'a> {
    pub cluster: &'a Cluster,
    pub claims: &'a Claims,
    pub agent_runs: &'a dyn Fn(&Name) -> bool,
}

impl<'a> View<'a> {
    /// The node's own word on an address, if it holds it.
    pub(super) fn holding(&self, node: &Name, address: IpAddr) -> Option<Entry<'a>> {
        self.cluster.reports.get(node)?.report.holding(address)
    }

    /// A holder took it, and did not merely find it again, after this second since 1970.
    pub(super) fn taken_after(&self, address: IpAddr, standing: &Standing, second: u32) -> bool {
        let holders = standing.holders.iter().flat_map(|holders| holders.iter());
        let mut entries = holders.filter_map(|node| self.holding(node, address));
        entries
            .any(|entry| entry.since > second && !matches!(entry.status.cause, Some(Cause::Adopted | Cause::Restored)))
    }
}
