//! The JSON of a notice. Fields may be added; any other change needs a new `version`.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Value, json};

use super::{queue::Notification, subject::WebhookSubject};
use crate::{
    claims::claimed_by,
    model::{
        Name,
        endpoints::Health,
        service::{Port, Service, ServiceKey},
    },
    observe::{
        holdings::{Holders, Holdings},
        view::ObserverView,
    },
};

/// All but the time and the Services' manifests, which the sender fills in.
#[derive(Debug)]
pub struct Draft {
    pub subject: WebhookSubject,
    pub fingerprint: u64,
    pub body: Value,
    /// For each of the body's Services, its key if it still exists.
    pub manifests: Vec<Option<ServiceKey>>,
}

impl Draft {
    /// How many ports and endpoints the body lists.
    pub fn items(&self) -> usize {
        let services = self.body["services"].as_array().into_iter().flatten();
        let lists = services.flat_map(|service| [&service["ports"], &service["endpoints"]]);
        lists.filter_map(Value::as_array).map(Vec::len).sum()
    }
}

/// `None` if the subject came and went before the receiver could hear of it.
pub fn draft(
    view: &ObserverView,
    holdings: &Holdings,
    subject: &WebhookSubject,
    notification: &Notification,
) -> Option<Draft> {
    let (before, exists) = (notification.before.as_deref(), subject.exists(view, holdings));
    if before.is_none() && !exists && !notification.uncertain {
        return None;
    }
    let address = if let WebhookSubject::Address(address) = subject { Some(*address) } else { None };
    let holding = address.and_then(|address| holdings.get(address));
    let holders = holding.and_then(|holding| holding.holders.as_ref());
    let previous = before.and_then(|before| before.holders.as_ref());
    let event = match (address.is_some(), before.is_some(), exists) {
        (true, _, false) => "address.released",
        (true, false, true) => "address.bound",
        (true, true, true) if holders != previous => "address.moved",
        (true, true, true) => "address.changed",
        (false, _, false) => "service.removed",
        (false, false, true) => "service.added",
        (false, true, true) => "service.changed",
    };
    let taken = address.zip(first(holders)).and_then(|(address, node)| view.holding(node, address));

    let old: Vec<_> = before.iter().flat_map(|before| &before.services).collect();
    let current = subject.services(view);
    let new = if exists { &current[..] } else { &[] };
    let listed = if current.is_empty() { &old } else { &current };
    let fingerprint = subject.fingerprint(view, holdings);
    let body = json!({
        "version": 1,
        "id": format!("{fingerprint:016x}"),
        "event": event,
        "subject": subject.to_string(),
        "address": address,
        "node": first(holders),
        "nodes": holders.map_or(&[][..], |holders| &holders[..]),
        "previousNode": first(previous),
        "cause": taken.and_then(|entry| entry.status.cause).filter(|_| holders != previous),
        "ports": difference(&old, new, |port| Some(port.port)),
        "nodePorts": difference(&old, new, |port| port.node_port),
        "services": listed.iter().map(|service| describe(view, holdings, service)).collect::<Vec<_>>(),
    });
    let manifests = listed.iter().map(|service| (!current.is_empty()).then(|| service.key.clone())).collect();
    Some(Draft { subject: subject.clone(), fingerprint, body, manifests })
}

fn first(holders: Option<&Holders>) -> Option<&Name> {
    holders?.first()
}

fn difference(old: &[&Arc<Service>], new: &[&Arc<Service>], number: fn(&Port) -> Option<u16>) -> Value {
    let [old, new] = [old, new].map(|services| {
        let ports = services.iter().flat_map(|service| service.ports.iter());
        ports.filter_map(|port| Some((number(port)?, port.protocol))).collect::<BTreeSet<_>>()
    });
    let [added, removed] = [new.difference(&old), old.difference(&new)]
        .map(|ports| ports.map(|(port, protocol)| json!({"protocol": protocol, "port": port})).collect::<Vec<_>>());
    json!({"added": added, "removed": removed})
}

fn describe(view: &ObserverView, holdings: &Holdings, service: &Service) -> Value {
    let slices = || view.cluster.slices_of(&service.key);
    let addresses = claimed_by(service, view.cluster).collect::<BTreeSet<_>>().into_iter();
    let addresses = addresses.map(|address| json!({"address": address, "node": first(holdings.holders(address))}));
    let ports = service.ports.iter().map(|port| {
        let resolved = slices().flat_map(|slice| slice.ports.iter()).filter(|(name, _)| *name == port.name);
        let target = port.target.or_else(|| resolved.map(|(_, number)| *number).min());
        json!({"name": port.name, "protocol": port.protocol, "port": port.port, "nodePort": port.node_port, "targetPort": target})
    });
    let endpoints = slices().flat_map(|slice| slice.endpoints.iter());
    let endpoints: BTreeSet<_> = endpoints.map(|endpoint| (endpoint.address, endpoint.node, endpoint.health)).collect();
    let endpoints = endpoints.into_iter().map(|(address, node, health)| {
        json!({"address": address, "node": node, "ready": health == Health::Ready, "serving": health != Health::NotReady})
    });
    json!({
        "namespace": service.key.namespace(),
        "name": service.key.name(),
        "addresses": addresses.collect::<Vec<_>>(),
        "ports": ports.collect::<Vec<_>>(),
        "endpoints": endpoints.collect::<Vec<_>>(),
        "manifest": null,
    })
}
