//! What the allocator knows about the agent that it runs in.

use std::net::IpAddr;

use crate::model::{Name, address_set::AddressSet, network::Link};

#[derive(Default)]
pub struct AllocatorConfig {
    pub node: Name,
    /// `--allow`; empty for everything.
    pub allowed: AddressSet,
    pub links: Vec<Link>,
    pub api_servers: Vec<IpAddr>,
}
