//! Add and delete jobs, keyed by CIDR. Pure: the time is handed in.
//!
//! A newer job for a key replaces the older, even one that waits for a retry, so a failed add cannot
//! land after its delete. Each key backs off alone, and retries never go ahead of new jobs.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use ipnetwork::IpNetwork;

use crate::support::backoff::Backoff;

const RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressJob {
    Add,
    Delete,
}

/// A job that has been taken out. Dropping it finishes the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobAttempt {
    pub cidr: IpNetwork,
    pub job: AddressJob,
    pub failures: u32,
    pub last_error: Option<String>,
}

pub struct JobQueue {
    fresh: BTreeMap<IpNetwork, AddressJob>,
    arrivals: VecDeque<IpNetwork>,
    waiting: BTreeMap<IpNetwork, (Instant, JobAttempt)>,
    schedule: BTreeSet<(Instant, IpNetwork)>,
    retries: u64,
    jitter: fastrand::Rng,
}

impl JobAttempt {
    pub fn new(cidr: IpNetwork, job: AddressJob) -> JobAttempt {
        JobAttempt { cidr, job, failures: 0, last_error: None }
    }
}

impl JobQueue {
    pub fn new(seed: u64) -> JobQueue {
        JobQueue {
            fresh: BTreeMap::new(),
            arrivals: VecDeque::new(),
            waiting: BTreeMap::new(),
            schedule: BTreeSet::new(),
            retries: 0,
            jitter: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn push(&mut self, cidr: IpNetwork, job: AddressJob) {
        if let Some((due, _)) = self.waiting.remove(&cidr) {
            self.schedule.remove(&(due, cidr));
        }
        if self.fresh.insert(cidr, job).is_none() {
            self.arrivals.push_back(cidr);
        }
    }

    /// Like [`JobQueue::push`], but the same job that is already backing off keeps doing so.
    pub fn ensure(&mut self, cidr: IpNetwork, job: AddressJob) {
        if self.waiting.get(&cidr).is_none_or(|(_, attempt)| attempt.job != job) {
            self.push(cidr, job);
        }
    }

    pub fn pop(&mut self, now: Instant) -> Option<JobAttempt> {
        if let Some(cidr) = self.arrivals.pop_front() {
            if self.arrivals.is_empty() {
                self.arrivals.shrink_to(256);
            }
            return self.fresh.remove(&cidr).map(|job| JobAttempt::new(cidr, job));
        }
        self.next_retry().filter(|due| *due <= now)?;
        let (_, cidr) = self.schedule.pop_first()?;
        self.waiting.remove(&cidr).map(|(_, attempt)| attempt)
    }

    pub fn retry(&mut self, mut attempt: JobAttempt, error: String, now: Instant) {
        let delay = RETRY.pause(attempt.failures, &mut self.jitter);
        attempt.failures = attempt.failures.saturating_add(1);
        attempt.last_error = Some(error);
        self.retries += 1;
        self.postpone(attempt, now + delay);
    }

    /// Puts a job back until `due`, unless a newer one has come for its key.
    pub fn postpone(&mut self, attempt: JobAttempt, due: Instant) {
        if !self.contains(attempt.cidr) {
            self.schedule.insert((due, attempt.cidr));
            self.waiting.insert(attempt.cidr, (due, attempt));
        }
    }

    pub fn contains(&self, cidr: IpNetwork) -> bool {
        self.fresh.contains_key(&cidr) || self.waiting.contains_key(&cidr)
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.schedule.first().map(|(due, _)| *due)
    }

    /// How many jobs have not been tried yet.
    pub fn untried(&self) -> usize {
        self.fresh.len()
    }

    pub fn depth(&self) -> usize {
        self.fresh.len() + self.waiting.len()
    }

    pub fn retries(&self) -> u64 {
        self.retries
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::support::generated;

    #[derive(Clone, Debug)]
    enum QueueOperation {
        Push(u8, AddressJob),
        Ensure(u8, AddressJob),
        Finish,
        Fail,
        PassMilliseconds(u64),
    }

    fn operation() -> impl Strategy<Value = QueueOperation> {
        let job = || (0..4_u8, prop_oneof![Just(AddressJob::Add), Just(AddressJob::Delete)]);
        prop_oneof![
            job().prop_map(|(host, job)| QueueOperation::Push(host, job)),
            job().prop_map(|(host, job)| QueueOperation::Ensure(host, job)),
            Just(QueueOperation::Finish),
            Just(QueueOperation::Fail),
            (0..500_u64).prop_map(QueueOperation::PassMilliseconds),
        ]
    }

    proptest! {
        #![proptest_config(generated::cases(200))]

        #[test]
        fn only_the_latest_job_of_each_key_runs_and_none_is_lost(operations in vec(operation(), 0..60)) {
            check_latest_jobs(operations);
        }
    }

    fn check_latest_jobs(operations: Vec<QueueOperation>) {
        let (mut queue, mut now, mut latest) = (JobQueue::new(1), Instant::now(), BTreeMap::new());
        for operation in operations {
            match operation {
                QueueOperation::Push(host, job) => {
                    queue.push(cidr(host), job);
                    latest.insert(cidr(host), job);
                }
                QueueOperation::Ensure(host, job) => {
                    queue.ensure(cidr(host), job);
                    latest.insert(cidr(host), job);
                }
                QueueOperation::Finish => {
                    if let Some(attempt) = queue.pop(now) {
                        assert_eq!(latest.remove(&attempt.cidr), Some(attempt.job));
                    }
                }
                QueueOperation::Fail => {
                    if let Some(attempt) = queue.pop(now) {
                        assert_eq!(latest.get(&attempt.cidr), Some(&attempt.job));
                        queue.retry(attempt, "no".into(), now);
                    }
                }
                QueueOperation::PassMilliseconds(time) => now += Duration::from_millis(time),
            }
            assert_eq!(queue.depth(), latest.len());
        }
        let rest = std::iter::from_fn(|| queue.pop(now + RETRY.longest)).map(|attempt| (attempt.cidr, attempt.job));
        assert_eq!(BTreeMap::from_iter(rest), latest);
    }

    fn cidr(host: u8) -> IpNetwork {
        format!("198.51.100.{host}/32").parse().unwrap()
    }

    fn fail_next(queue: &mut JobQueue, now: Instant) {
        let attempt = queue.pop(now).unwrap();
        queue.retry(attempt, "no".into(), now);
    }

    #[test]
    fn a_newer_job_takes_the_place_of_the_older() {
        let (mut queue, now) = (JobQueue::new(1), Instant::now());
        queue.push(cidr(2), AddressJob::Add);
        queue.push(cidr(1), AddressJob::Add);
        queue.push(cidr(2), AddressJob::Delete);
        let jobs: Vec<_> = std::iter::from_fn(|| queue.pop(now)).map(|attempt| (attempt.cidr, attempt.job)).collect();
        assert_eq!(jobs, [(cidr(2), AddressJob::Delete), (cidr(1), AddressJob::Add)]);
    }

    #[test]
    fn a_failed_add_never_lands_after_its_delete() {
        let (mut queue, now) = (JobQueue::new(1), Instant::now());
        queue.push(cidr(1), AddressJob::Add);
        fail_next(&mut queue, now);
        queue.push(cidr(2), AddressJob::Add);
        let in_flight = queue.pop(now).unwrap();
        queue.push(cidr(1), AddressJob::Delete);
        queue.push(cidr(2), AddressJob::Delete);
        queue.retry(in_flight, "no".into(), now);
        let jobs: Vec<_> = std::iter::from_fn(|| queue.pop(now + RETRY.longest)).map(|attempt| attempt.job).collect();
        assert_eq!(jobs, [AddressJob::Delete, AddressJob::Delete]);
    }

    #[test]
    fn a_failing_key_delays_no_other() {
        let (mut queue, now) = (JobQueue::new(1), Instant::now());
        queue.push(cidr(1), AddressJob::Add);
        fail_next(&mut queue, now);
        queue.ensure(cidr(1), AddressJob::Add);
        assert_eq!(queue.pop(now), None);
        queue.push(cidr(2), AddressJob::Add);
        assert_eq!(queue.pop(now + RETRY.longest).unwrap().cidr, cidr(2));
        assert_eq!(queue.pop(now + RETRY.longest).unwrap().failures, 1);
    }

    #[test]
    fn retries_back_off_with_jitter_up_to_a_ceiling() {
        let (mut queue, mut now) = (JobQueue::new(1), Instant::now());
        queue.push(cidr(1), AddressJob::Add);
        let mut delays = Vec::new();
        for _ in 0..40 {
            fail_next(&mut queue, now);
            delays.push(queue.next_retry().unwrap() - now);
            now = queue.next_retry().unwrap();
        }
        assert!(delays[0] <= RETRY.first && delays[..9].is_sorted(), "{delays:?}");
        assert!(delays[9..].iter().all(|delay| (RETRY.longest / 2..=RETRY.longest).contains(delay)), "{delays:?}");
        assert_ne!(delays[38], delays[39]);
        assert_eq!((queue.depth(), queue.retries()), (1, 40));
    }
}
