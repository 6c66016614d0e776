//! What follows from a Service's ports and endpoints, worked out once for all of its addresses.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use crate::model::{
    Name,
    endpoints::Health,
    service::{GuardPort, ServiceKey},
};

/// The ports of the slices that have an endpoint on this node. The key is set for an endpoint at a claimed address.
pub(super) type HostListeners = BTreeMap<Option<IpAddr>, Vec<Arc<[(Name, u16)]>>>;

/// Valid until the store or the node's addresses change.
#[derive(Default)]
pub struct ServiceCache {
    /// By whether the family is IPv4.
    pub(super) serving_nodes: BTreeMap<(ServiceKey, bool), BTreeMap<Name, Health>>,
    pub(super) listeners: BTreeMap<ServiceKey, HostListeners>,
    /// By whether ports are kept for a proxy, and by the address if it is one of the Service's endpoints.
    pub(super) ports: BTreeMap<(ServiceKey, bool, Option<IpAddr>), Vec<GuardPort>>,
    /// How many ports and endpoints were read to fill it.
    pub items_read: usize,
}
