//! One Event about a Service, and the Kubernetes object for it.

use k8s_openapi::{
    api::core::v1::{self, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};

use crate::{
    model::{
        Name,
        service::{Service, ServiceKey},
        uid::Uid,
    },
    support::{hash::hash_text, text::printable},
};

/// Something that happened to a Service.
#[derive(Clone, Debug)]
pub struct ServiceEvent {
    pub(super) service: ServiceKey,
    pub(super) uid: Uid,
    pub(super) warning: bool,
    pub(super) reason: Name,
    pub(super) message: Box<str>,
    pub(super) at: Timestamp,
    /// A waiting Event is replaced by a newer one with the same topic.
    pub(super) topic: u64,
    /// Names the Event, so that any agent that reports the same thing picks the same name.
    pub(super) identity: u64,
    pub unless_exists: bool,
}

impl ServiceEvent {
    pub fn normal(service: &Service, reason: &str, message: &str) -> ServiceEvent {
        ServiceEvent {
            service: service.key.clone(),
            uid: service.uid.clone(),
            warning: false,
            reason: reason.into(),
            message: printable(message).into(),
            at: Timestamp::now(),
            topic: hash_text(&service.uid.to_string()),
            identity: hash_text(&format!("{} {reason} {message}", service.uid)),
            unless_exists: false,
        }
    }

    pub fn warning(service: &Service, reason: &str, message: &str) -> ServiceEvent {
        ServiceEvent { warning: true, ..ServiceEvent::normal(service, reason, message) }
    }

    /// Narrows the topic from the whole Service, so that Events on other topics do not replace it.
    pub fn about(self, topic: &str) -> ServiceEvent {
        ServiceEvent { topic: hash_text(&format!("{} {topic}", self.uid)), ..self }
    }

    /// For an Event that two agents might word differently.
    pub fn identified_by(self, identity: &str) -> ServiceEvent {
        ServiceEvent { identity: hash_text(&format!("{} {identity}", self.uid)), ..self }
    }

    /// Has no effect if the cluster still has the same Event, from an earlier leader perhaps.
    pub fn unless_exists(self) -> ServiceEvent {
        ServiceEvent { unless_exists: true, ..self }
    }

    /// `node` is the node that sends it.
    pub fn to_object(&self, node: &str) -> v1::Event {
        let name = format!("{}.{:016x}", self.service.name(), self.identity);
        v1::Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("Service".into()),
                namespace: Some(self.service.namespace().into()),
                name: Some(self.service.name().into()),
                uid: Some(self.uid.to_string()),
                ..ObjectReference::default()
            },
            type_: Some(if self.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(self.reason.to_string()),
            message: Some(self.message.to_string()),
            source: Some(EventSource { component: Some("extip".into()), host: Some(node.into()) }),
            first_timestamp: Some(Time(self.at)),
            last_timestamp: Some(Time(self.at)),
            count: Some(1),
            ..Default::default()
        }
    }
}
