//! What a notice is about, and digests that tell whether it has changed.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    claims::claimed_by,
    kubernetes::store::Cluster,
    model::service::{Service, ServiceKey},
    observe::{holdings::Holdings, view::ObserverView},
};

/// What receivers are told about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    Addresses,
    /// Addresses, and every Service besides.
    Services,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WebhookSubject {
    Address(IpAddr),
    Service(ServiceKey),
}

impl WebhookSubject {
    pub fn parse(text: &str) -> Option<WebhookSubject> {
        match text.split_once('/') {
            Some((namespace, name)) => Some(WebhookSubject::Service(ServiceKey::new(namespace, name))),
            None => text.parse().ok().map(WebhookSubject::Address),
        }
    }

    pub fn services<'a>(&self, view: &ObserverView<'a>) -> Vec<&'a Arc<Service>> {
        let stored = |key| view.cluster.services.get(key);
        match self {
            WebhookSubject::Address(address) => view.claims.claimants(*address).filter_map(stored).collect(),
            WebhookSubject::Service(key) => {
                stored(key).filter(|service| service.skipped.is_none()).into_iter().collect()
            }
        }
    }

    /// The address is bound, or the Service is there and passes the filters.
    pub fn exists(&self, view: &ObserverView, holdings: &Holdings) -> bool {
        match self {
            WebhookSubject::Address(address) => holdings.holders(*address).is_some(),
            WebhookSubject::Service(_) => !self.services(view).is_empty(),
        }
    }

    /// The same on every agent that sees the same state.
    pub fn fingerprint(&self, view: &ObserverView, holdings: &Holdings) -> u64 {
        let services = if self.exists(view, holdings) { self.services(view) } else { Vec::new() };
        let gists = services.iter().map(|service| {
            let gist =
                if let WebhookSubject::Service(_) = self { whole(view.cluster, service) } else { ports(service) };
            (gist, endpoints(view.cluster, &service.key))
        });
        let holders = if let WebhookSubject::Address(address) = self { holdings.holders(*address) } else { None };
        digest((self.to_string(), holders, gists.collect::<Vec<_>>()))
    }
}

impl fmt::Display for WebhookSubject {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            WebhookSubject::Address(address) => address.fmt(out),
            WebhookSubject::Service(key) => key.fmt(out),
        }
    }
}

/// What of a Service matters to those who follow its addresses.
pub fn ports(service: &Service) -> u64 {
    let ports = service.ports.iter();
    let ports =
        ports.map(|port| (&port.name, port.protocol, port.port, port.node_port, port.target, &port.target_name));
    digest((&service.key, in_any_order(ports.map(digest))))
}

/// What of a Service matters to those who follow Services.
pub fn whole(cluster: &Cluster, service: &Service) -> u64 {
    digest((ports(service), service.digests.manifest, claimed_by(service, cluster).collect::<Vec<_>>()))
}

/// 0 for none. Neither their order counts, nor how they are spread over slices.
pub fn endpoints(cluster: &Cluster, service: &ServiceKey) -> u32 {
    in_any_order(cluster.slices_of(service).flat_map(|slice| {
        let ports = in_any_order(slice.ports.iter().map(digest));
        slice
            .endpoints
            .iter()
            .map(move |endpoint| digest((endpoint.address, &endpoint.node, endpoint.health as u8, ports)))
    })) as u32
}

fn in_any_order(digests: impl Iterator<Item = u64>) -> u64 {
    digests.fold(0, u64::wrapping_add)
}

/// Two builds may differ in this, which at worst repeats a notice during an upgrade.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
