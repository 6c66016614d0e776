//! Hands Events to the task that sends them, without waiting.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::sync::mpsc;

use super::{
    event::ServiceEvent,
    queue,
    sender::{self, PER_SECOND},
};
use crate::{kubernetes::client::Api, model::Name};

/// The handle through which Events are sent. The default one sends nothing, for a dry run.
#[derive(Clone, Default)]
pub struct Events {
    channel: Option<mpsc::Sender<ServiceEvent>>,
    waiting: Arc<AtomicUsize>,
}

impl Events {
    /// The future sends the Events, and ends when the last handle is dropped.
    pub fn new(api: Api, node: Name) -> (Events, impl Future<Output = ()> + Send + 'static) {
        let (channel, inbox) = mpsc::channel(queue::CAPACITY);
        let waiting = Arc::new(AtomicUsize::new(0));
        (Events { channel: Some(channel), waiting: waiting.clone() }, sender::run(api, node, inbox, waiting))
    }

    /// Never waits. When thousands are waiting, some are lost.
    pub fn send(&self, event: ServiceEvent) {
        if let Some(channel) = &self.channel {
            let _ = channel.try_send(event);
        }
    }

    /// True if an Event handed over now would be sent within about a second.
    pub fn has_room(&self) -> bool {
        let unread = self.channel.as_ref().map_or(0, |channel| channel.max_capacity() - channel.capacity());
        unread + self.waiting.load(Ordering::Relaxed) < PER_SECOND
    }
}

#[cfg(test)]
impl Events {
    /// A handle whose Events go to the test instead.
    pub fn collected() -> (Events, mpsc::Receiver<ServiceEvent>) {
        let (channel, sent) = mpsc::channel(queue::CAPACITY);
        (Events { channel: Some(channel), ..Events::default() }, sent)
    }
}
