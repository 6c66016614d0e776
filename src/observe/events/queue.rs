//! The Events that wait to be sent: bounded, oldest first, and one for each topic.

use std::collections::VecDeque;

use super::event::ServiceEvent;

pub const CAPACITY: usize = 2_048;

#[derive(Default)]
pub struct EventQueue(VecDeque<ServiceEvent>);

impl EventQueue {
    /// Returns false if the oldest Event had to make room.
    pub fn push(&mut self, event: ServiceEvent) -> bool {
        if let Some(older) = self.0.iter_mut().find(|older| older.topic == event.topic) {
            *older = event;
            return true;
        }
        let has_room = self.0.len() < CAPACITY;
        if !has_room {
            self.0.pop_front();
        }
        self.0.push_back(event);
        has_room
    }

    /// Takes back an Event that could not be sent, unless a newer one on its topic is waiting.
    pub fn retry(&mut self, event: ServiceEvent) {
        if self.0.len() < CAPACITY && self.0.iter().all(|newer| newer.topic != event.topic) {
            self.0.push_back(event);
        }
    }

    pub fn pop(&mut self) -> Option<ServiceEvent> {
        let event = self.0.pop_front();
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        event
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::service::Service;

    fn event(topic: usize, message: &str) -> ServiceEvent {
        ServiceEvent::normal(&Service::default(), "Bound", message).about(&topic.to_string())
    }

    fn messages(mut queue: EventQueue) -> Vec<String> {
        std::iter::from_fn(|| queue.pop()).map(|event| event.message.into()).collect()
    }

    #[test]
    fn the_newest_event_on_a_topic_wins_even_over_a_retry() {
        let mut queue = EventQueue::default();
        for (topic, message) in [(1, "old"), (2, "other"), (1, "new")] {
            queue.push(event(topic, message));
        }
        queue.retry(event(1, "failed"));
        queue.retry(event(3, "again"));
        assert_eq!(messages(queue), ["new", "other", "again"]);
    }

    #[test]
    fn a_full_queue_loses_its_oldest() {
        let mut queue = EventQueue::default();
        let kept = (0..=CAPACITY).filter(|topic| queue.push(event(*topic, &topic.to_string()))).count();
        assert_eq!((kept, queue.len()), (CAPACITY, CAPACITY));
        assert_eq!(messages(queue)[0], "1");
    }
}
