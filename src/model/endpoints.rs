//! What we keep of an EndpointSlice.

use std::net::IpAddr;

use serde::Serialize;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Health {
    Ready,
    /// Shutting down but still serving: a last resort.
    Terminating,
    NotReady,
}

impl Health {
    /// The API defines an unset `ready` or `serving` as true.
    pub fn of(ready: Option<bool>, serving: Option<bool>, terminating: Option<bool>) -> Health {
        match (ready, serving, terminating) {
            (None | Some(true), ..) => Health::Ready,
            (_, None | Some(true), Some(true)) => Health::Terminating,
            _ => Health::NotReady,
        }
    }
}
