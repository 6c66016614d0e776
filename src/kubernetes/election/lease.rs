//! What we keep of the leader's Lease.

use super::Name;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LeaderLease {
    pub version: u64,
    /// `<node>_<process>`; empty once released.
    pub holder: Name,
    /// What the leader has written down for its successors.
    pub ledger: Name,
}

impl LeaderLease {
    pub fn node(&self) -> &str {
        self.holder.rsplit_once('_').map_or(&self.holder, |(node, _)| node)
    }
}
