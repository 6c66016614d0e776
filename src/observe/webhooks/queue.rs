//! The pending notices for one receiver. Each subject has at most one, so the newest state wins and order is kept.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::subject::WebhookSubject;
use crate::{
    model::service::Service,
    observe::{
        holdings::Holders,
        schedule::{Schedule, Tick, earliest},
    },
    support::{backoff::Backoff, dense::DenseSet},
};

const MOST_WAITING: usize = 16_384;
const MOST_IN_FLIGHT: usize = 8;
/// While this many notices wait for a retry, the receiver is not tried with new subjects.
const MOST_FAILING: usize = 256;
const RETRIES: u8 = 10;
/// From 1 to 2 s after the first failure, doubling to between 30 and 60 s.
const RETRY: Backoff = Backoff { first: Duration::from_secs(2), longest: Duration::from_secs(60) };

#[derive(Default)]
pub struct NotificationQueue {
    waiting: Schedule<WebhookSubject, Notification>,
    /// Subjects that the receiver has never heard of. They come by the thousand, so they are kept small.
    unsent: DenseSet<WebhookSubject>,
    last_unsent: Tick,
    /// With the notice, and its due time, that must follow the one in flight.
    in_flight: BTreeMap<WebhookSubject, (Notification, Option<(Tick, Notification)>)>,
    pub dropped: u64,
}

/// Only what the receiver knew is kept. What it should know is looked up at the time of sending.
#[derive(Clone, Default)]
pub struct Notification {
    /// Unset if the address was not bound, or the Service was not there.
    pub before: Option<Box<Before>>,
    /// The receiver may have heard more than `before`: from an attempt that seemed to fail, or another leader.
    pub uncertain: bool,
    changed: Tick,
    failures: u8,
}

#[derive(Clone)]
pub struct Before {
    pub holders: Option<Holders>,
    pub services: Vec<Arc<Service>>,
}

impl NotificationQueue {
    /// `following`: another agent leads, and may have delivered what still waits here.
    pub fn note(&mut self, subject: &WebhookSubject, before: Option<&Before>, following: bool, due: Tick) {
        let never_sent = self.unsent.remove(subject).is_some() && !following;
        let before = before.filter(|_| !never_sent).cloned().map(Box::new);
        let notification = Notification { before, uncertain: following, changed: due, failures: 0 };
        if let Some((_, next)) = self.in_flight.get_mut(subject) {
            *next = Some(merged(next.take(), due, notification));
        } else if notification.before.is_some() || never_sent || self.waiting.contains(subject) {
            let (due, notification) = merged(self.waiting.remove(subject), due, notification);
            self.wait(subject.clone(), due, notification);
        } else if self.unsent.len() < 2 * MOST_WAITING {
            self.unsent.insert(subject.clone(), ());
            self.last_unsent = due;
        } else {
            self.dropped += 1;
        }
    }

    pub fn due(&self) -> Option<Tick> {
        let unsent = (!self.unsent.is_empty() && self.waiting.len() < MOST_FAILING).then_some(0);
        earliest([self.waiting.due(), unsent]).filter(|_| self.in_flight.len() < MOST_IN_FLIGHT)
    }

    /// The next notice that is due. It is then for `launch` or `wait`, or to be forgotten.
    pub fn pop(&mut self, now: Tick) -> Option<(WebhookSubject, Notification)> {
        self.due().filter(|due| *due <= now)?;
        let waiting = self.waiting.pop(now).map(|(subject, _, notification)| (subject, notification));
        waiting.or_else(|| Some((self.unsent.pop_first()?.0, Notification::default())))
    }

    pub fn wait(&mut self, subject: WebhookSubject, due: Tick, notification: Notification) {
        if self.waiting.len() >= MOST_WAITING {
            self.waiting.pop(Tick::MAX);
            self.dropped += 1;
        }
        self.waiting.set(subject, due, notification);
    }

    pub fn launch(&mut self, subject: WebhookSubject, notification: Notification) {
        self.in_flight.insert(subject, (notification, None));
    }

    pub fn delivered(&mut self, subject: WebhookSubject) {
        if let Some((_, Some((due, next)))) = self.in_flight.remove(&subject) {
            self.wait(subject, due, next);
        }
    }

    pub fn failed(&mut self, subject: WebhookSubject, now: Tick) {
        let Some((notification, next)) = self.in_flight.remove(&subject) else { return };
        let notification = Notification { uncertain: true, failures: notification.failures + 1, ..notification };
        if let Some((due, next)) = next {
            let (due, notification) = merged(Some((due, notification)), due, next);
            self.wait(subject, due, notification);
        } else if notification.failures <= RETRIES {
            let pause = RETRY.pause(u32::from(notification.failures) - 1, &mut fastrand::Rng::new());
            self.wait(subject, now + pause.as_millis() as Tick, notification);
        } else {
            self.dropped += 1;
        }
    }

    pub fn is_pending(&self, subject: &WebhookSubject) -> bool {
        self.waiting.contains(subject) || self.unsent.contains_key(subject)
    }

    pub fn forget(&mut self, subject: &WebhookSubject) {
        self.waiting.remove(subject);
        self.unsent.remove(subject);
    }

    pub fn forget_until(&mut self, until: Tick) {
        self.waiting.retain(|notification| notification.changed > until);
        if self.last_unsent <= until {
            self.unsent = DenseSet::default();
        }
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.unsent.len() + self.in_flight.len()
    }
}

/// A newer change starts its retries afresh, and does not wait out the older notice's pause.
fn merged(older: Option<(Tick, Notification)>, due: Tick, newer: Notification) -> (Tick, Notification) {
    let Some((older_due, older)) = older else { return (due, newer) };
    (due.min(older_due), Notification { before: older.before, uncertain: older.uncertain || newer.uncertain, ..newer })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(number: u32) -> WebhookSubject {
        WebhookSubject::Address(std::net::Ipv4Addr::from(number).into())
    }

    fn held_by(node: &str) -> Before {
        Before { holders: Some(Arc::new(vec![node.into()])), services: Vec::new() }
    }

    fn launch(queue: &mut NotificationQueue, now: Tick) -> Option<String> {
        let (subject, notification) = queue.pop(now)?;
        queue.launch(subject, notification.clone());
        Some(notification.before.and_then(|before| before.holders).map(|holders| holders.join(",")).unwrap_or_default())
    }

    #[test]
    fn a_notice_is_retried_ten_times_with_pauses_from_a_second_to_a_minute() {
        let (mut queue, mut now, mut pauses) = (NotificationQueue::default(), 0, Vec::new());
        queue.note(&subject(1), None, false, now);
        while launch(&mut queue, now).is_some() {
            queue.failed(subject(1), now);
            pauses.extend(queue.due().map(|due| due - std::mem::replace(&mut now, due)));
        }
        assert_eq!((pauses.len(), queue.dropped, queue.len()), (10, 1, 0));
        assert!(pauses[0] <= 2_000 && pauses[9] >= 30_000, "{pauses:?}");
        assert!(pauses.iter().all(|pause| (1_000..=60_000).contains(pause)), "{pauses:?}");
    }

    #[test]
    fn a_change_waits_for_the_notice_in_flight_and_starts_from_what_arrived() {
        for (arrives, known) in [(true, "n2"), (false, "n1")] {
            let mut queue = NotificationQueue::default();
            queue.note(&subject(1), Some(&held_by("n1")), false, 0);
            launch(&mut queue, 0);
            queue.note(&subject(1), Some(&held_by("n2")), false, 1);
            queue.note(&subject(1), Some(&held_by("n3")), false, 2);
            assert_eq!(launch(&mut queue, 2), None);
            if arrives {
                queue.delivered(subject(1))
            } else {
                queue.failed(subject(1), 2)
            }
            assert_eq!((launch(&mut queue, 2).as_deref(), queue.len()), (Some(known), 1));
        }
    }

    #[test]
    fn the_queue_and_the_requests_in_flight_are_bounded() {
        let mut queue = NotificationQueue::default();
        for number in 0..MOST_WAITING as u32 + 5 {
            queue.note(&subject(number), Some(&held_by("n1")), false, 0);
        }
        assert_eq!((queue.len(), queue.dropped), (MOST_WAITING, 5));
        assert_eq!(std::iter::from_fn(|| launch(&mut queue, 0)).count(), MOST_IN_FLIGHT);
    }
}
