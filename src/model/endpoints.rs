//! What we keep of an EndpointSlice.

use std::net::IpAddr;

use super::{Name, service::ServiceKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: ServiceKey,
    /// The number behind each of the Service's port names.
    pub ports: Box<[(Name, u16)]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub node: Option<Name>,
    pub health: Health,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// Shutting down but still serving: a last resort.
    Terminating,
    NotReady,
}
