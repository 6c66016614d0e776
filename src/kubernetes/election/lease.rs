//! What we keep of the leader's Lease.

use crate::model::Name;

pub const LEASE_NAME: &str = "extip-leader";
pub const LEDGER_ANNOTATION: &str = "extip.io/ledger";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaderLease {
    pub version: u64,
    /// `<node>_<process>`; empty once released.
    pub holder: Name,
    /// The allocator's pending writes, which the next leader inherits.
    pub ledger: Name,
}

impl LeaderLease {
    pub fn node(&self) -> &str {
        self.holder.rsplit_once('_').map_or(&self.holder, |(node, _)| node)
    }
}
