//! The notices that one receiver is owed: one for each subject, so the newest state wins and order holds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::subject::Subject;
use crate::{
    model::service::Service,
    observe::{
        agenda::{Agenda, Tick, earliest},
        holdings::Holders,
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
pub struct Queue {
    waiting: Agenda<Subject, Notice>,
    /// Subjects that the receiver has never heard of. They come by the thousand, so they are kept small.
    newcomers: DenseSet<Subject>,
    last_newcomer: Tick,
    /// With the notice, and its due time, that must follow the one in flight.
    in_flight: BTreeMap<Subject, (Notice, Option<(Tick, Notice)>)>,
    pub dropped: u64,
}

/// Only what the receiver knew is kept. What it should know is looked up at the time of sending.
#[derive(Clone, Default)]
pub struct Notice {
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

impl Queue {
    /// `following`: another agent leads, and may have told what still waits here.
    pub fn note(&mut self, subject: &Subject, before: Option<&Before>, following: bool, due: Tick) {
        let unheard_of = self.newcomers.remove(subject).is_some() && !following;
        let before = before.filter(|_| !unheard_of).cloned().map(Box::new);
        let notice = Notice { before, uncertain: following, changed: due, failures: 0 };
        if let Some((_, next)) = self.in_flight.get_mut(subject) {
            *next = Some(merged(next.take(), due, notice));
        } else if notice.before.is_some() || unheard_of || self.waiting.contains(subject) {
            let (due, notice) = merged(self.waiting.remove(subject), due, notice);
            self.wait(subject.clone(), due, notice);
        } else if self.newcomers.len() < 2 * MOST_WAITING {
            self.newcomers.insert(subject.clone(), ());
            self.last_newcomer = due;
        } else {
            self.dropped += 1;
        }
    }

    pub fn due(&self) -> Option<Tick> {
        let newcomers = (!self.newcomers.is_empty() && self.waiting.len() < MOST_FAILING).then_some(0);
        earliest([self.waiting.due(), newcomers]).filter(|_| self.in_flight.len() < MOST_IN_FLIGHT)
    }

    /// The next notice that is due. It is then for `launch` or `wait`, or to be forgotten.
    pub fn pop(&mut self, now: Tick) -> Option<(Subject, Notice)> {
        self.due().filter(|due| *due <= now)?;
        let waiting = self.waiting.pop(now).map(|(subject, _, notice)| (subject, notice));
        waiting.or_else(|| Some((self.newcomers.pop_first()?.0, Notice::default())))
    }

    pub fn wait(&mut self, subject: Subject, due: Tick, notice: Notice) {
        if self.waiting.len() >= MOST_WAITING {
            self.waiting.pop(Tick::MAX);
            self.dropped += 1;
        }
        self.waiting.set(subject, due, notice);
    }

    pub fn launch(&mut self, subject: Subject, notice: Notice) {
        self.in_flight.insert(subject, (notice, None));
    }

    pub fn delivered(&mut self, subject: Subject) {
        if let Some((_, Some((due, next)))) = self.in_flight.remove(&subject) {
            self.wait(subject, due, next);
        }
    }

    pub fn failed(&mut self, subject: Subject, now: Tick) {
        let Some((notice, next)) = self.in_flight.remove(&subject) else { return };
        let notice = Notice { uncertain: true, failures: notice.failures + 1, ..notice };
        if let Some((due, next)) = next {
            let (due, notice) = merged(Some((due, notice)), due, next);
            self.wait(subject, due, notice);
        } else if notice.failures <= RETRIES {
            let pause = RETRY.pause(u32::from(notice.failures) - 1, &mut fastrand::Rng::new());
            self.wait(subject, now + pause.as_millis() as Tick, notice);
        } else {
            self.dropped += 1;
        }
    }

    pub fn is_owed(&self, subject: &Subject) -> bool {
        self.waiting.contains(subject) || self.newcomers.contains_key(subject)
    }

    pub fn forget(&mut self, subject: &Subject) {
        self.waiting.remove(subject);
        self.newcomers.remove(subject);
    }

    pub fn forget_until(&mut self, until: Tick) {
        self.waiting.retain(|notice| notice.changed > until);
        if self.last_newcomer <= until {
            self.newcomers = DenseSet::default();
        }
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.newcomers.len() + self.in_flight.len()
    }
}

/// New news starts its retries afresh, and does not wait out the older notice's pause.
fn merged(older: Option<(Tick, Notice)>, due: Tick, newer: Notice) -> (Tick, Notice) {
    let Some((older_due, older)) = older else { return (due, newer) };
    (due.min(older_due), Notice { before: older.before, uncertain: older.uncertain || newer.uncertain, ..newer })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(number: u32) -> Subject {
        Subject::Address(std::net::Ipv4Addr::from(number).into())
    }

    fn held_by(node: &str) -> Before {
        Before { holders: Some(Arc::new(vec![node.into()])), services: Vec::new() }
    }

    fn launch(queue: &mut Queue, now: Tick) -> Option<String> {
        let (subject, notice) = queue.pop(now)?;
        queue.launch(subject, notice.clone());
        Some(notice.before.and_then(|before| before.holders).map(|holders| holders.join(",")).unwrap_or_default())
    }

    #[test]
    fn a_notice_is_retried_ten_times_with_pauses_from_a_second_to_a_minute() {
        let (mut queue, mut now, mut pauses) = (Queue::default(), 0, Vec::new());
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
            let mut queue = Queue::default();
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
        let mut queue = Queue::default();
        for number in 0..MOST_WAITING as u32 + 5 {
            queue.note(&subject(number), Some(&held_by("n1")), false, 0);
        }
        assert_eq!((queue.len(), queue.dropped), (MOST_WAITING, 5));
        assert_eq!(std::iter::from_fn(|| launch(&mut queue, 0)).count(), MOST_IN_FLIGHT);
    }
}
