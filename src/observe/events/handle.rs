//! Kubernetes Events: handed over without waiting, and sent at a bounded rate.

mod outbox;
mod sender;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::SystemTime,
};

use tokio::sync::mpsc;

use crate::{
    kubernetes::client::Api,
    model::{
        Name,
        service::{Service, ServiceKey},
        uid::Uid,
    },
    support::{hash::hash_text, text::printable},
};
pub use sender::PER_SECOND;

/// The handle through which Events are sent. The default one sends nothing, for a dry run.
#[derive(Clone, Default)]
pub struct Events {
    channel: Option<mpsc::Sender<Event>>,
    waiting: Arc<AtomicUsize>,
}

/// Something that happened to a Service.
#[derive(Clone, Debug)]
pub struct Event {
    service: ServiceKey,
    uid: Uid,
    warning: bool,
    reason: Name,
    message: Box<str>,
    at: SystemTime,
    /// A waiting Event is replaced by a newer one with the same topic.
    topic: u64,
    /// Names the Event, so that any agent that tells the same thing picks the same name.
    identity: u64,
    unless_told: bool,
}

impl Events {
    /// The future sends the Events, and ends when the last handle is dropped.
    pub fn new(api: Api, node: Name) -> (Events, impl Future<Output = ()> + Send + 'static) {
        let (channel, inbox) = mpsc::channel(outbox::CAPACITY);
        let waiting = Arc::new(AtomicUsize::new(0));
        (Events { channel: Some(channel), waiting: waiting.clone() }, sender::run(api, node, inbox, waiting))
    }

    /// Never waits. When thousands are waiting, some are lost.
    pub fn send(&self, event: Event) {
        if let Some(channel) = &self.channel {
            let _ = channel.try_send(event);
        }
    }

    /// For callers that can hold their news back until it would be sent soon.
    pub fn has_room(&self) -> bool {
        let unread = self.channel.as_ref().map_or(0, |channel| channel.max_capacity() - channel.capacity());
        unread + self.waiting.load(Ordering::Relaxed) < PER_SECOND
    }
}

impl Event {
    pub fn normal(service: &Service, reason: &str, message: &str) -> Event {
        Event {
            service: service.key.clone(),
            uid: service.uid.clone(),
            warning: false,
            reason: reason.into(),
            message: printable(message).into(),
            at: SystemTime::now(),
            topic: hash_text(&service.uid.to_string()),
            identity: hash_text(&format!("{} {reason} {message}", service.uid)),
            unless_told: false,
        }
    }

    pub fn warning(service: &Service, reason: &str, message: &str) -> Event {
        Event { warning: true, ..Event::normal(service, reason, message) }
    }

    /// Narrows the topic from the whole Service, so that Events on other topics do not replace it.
    pub fn about(self, topic: &str) -> Event {
        Event { topic: hash_text(&format!("{} {topic}", self.uid)), ..self }
    }

    /// For news that two agents might word differently.
    pub fn identified_by(self, identity: &str) -> Event {
        Event { identity: hash_text(&format!("{} {identity}", self.uid)), ..self }
    }

    /// Has no effect if the cluster still has the same Event, from an earlier leader perhaps.
    pub fn unless_told(self) -> Event {
        Event { unless_told: true, ..self }
    }
}

#[cfg(test)]
impl Events {
    /// A handle whose Events go to the test instead.
    pub fn collected() -> (Events, mpsc::Receiver<Event>) {
        let (channel, sent) = mpsc::channel(outbox::CAPACITY);
        (Events { channel: Some(channel), ..Events::default() }, sent)
    }
}

#[cfg(test)]
impl Event {
    /// The object to create, and whether one of the same name makes it needless.
    pub fn into_parts(self) -> (serde_json::Value, bool) {
        (sender::object("", &self), self.unless_told)
    }
}
