//! Who leads, as a state machine: the Lease and the time go in, conditional writes come out.

use std::time::{Duration, Instant};

use super::lease::LeaderLease;
use crate::{model::Name, support::backoff::Backoff};

const RENEW_EVERY: Duration = Duration::from_secs(3);
/// How long an unchanged Lease is respected, by our own clock.
pub const LEASE_DURATION: Duration = Duration::from_secs(9);
const SUSPECT_TIMEOUT: Duration = Duration::from_millis(700);
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(30) };

/// Makes us the holder, if the Lease is still at `version`, or still absent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseWrite {
    pub version: Option<u64>,
    pub holder: Name,
    pub ledger: Name,
    pub acquires: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseWriteResult {
    At(u64),
    /// Someone else has changed the Lease.
    Conflict,
    /// The write may or may not have been applied.
    Failed,
}

/// What the answer to a write means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TermChange {
    Gained {
        ledger: Name,
    },
    /// The ledger is stored, and no one else has led since `Gained`.
    Renewed,
    Lost,
}

/// A leader that cannot reach the API server still considers itself the leader, so two agents may do so at once.
/// An action that must not happen twice therefore goes into the ledger first, and waits for `Renewed`.
pub struct Election {
    node: Name,
    identity: Name,
    random: fastrand::Rng,
    /// The Lease as last watched; unset until it has been listed.
    seen: Option<Option<LeaderLease>>,
    /// While we lead, the version that our last write made.
    held_version: Option<u64>,
    /// Until it first leads, a process assumes that a Lease held by its own node is left from before a restart.
    has_led: bool,
    in_flight: Option<LeaseWrite>,
    due: Option<Instant>,
    failures: u32,
}

impl Election {
    pub fn new(node: Name, mut random: fastrand::Rng) -> Self {
        let identity = format!("{node}_{:016x}", random.u64(..)).into();
        let (seen, held_version, in_flight, due) = (None, None, None, None);
        Election { node, identity, random, seen, held_version, has_led: false, in_flight, due, failures: 0 }
    }

    pub fn leads(&self) -> bool {
        self.held_version.is_some()
    }

    /// Takes the Lease from the watch; unset if it does not exist.
    pub fn observe(&mut self, lease: Option<LeaderLease>, now: Instant) -> Option<TermChange> {
        if self.seen.as_ref() == Some(&lease) {
            return None;
        }
        let ours = lease.as_ref().is_some_and(|lease| lease.holder == self.identity);
        self.seen = Some(lease);
        if ours && self.leads() {
            return None;
        }
        self.failures = 0;
        self.due = Some(now + self.wait_for_turn());
        self.held_version.take().map(|_| TermChange::Lost)
    }

    /// `node` seems to be lost. If it leads, it is given only a moment to renew.
    pub fn suspect(&mut self, node: &str, now: Instant) {
        if !self.leads() && self.seen.iter().flatten().any(|lease| lease.node() == node) {
            self.due = self.due.min(Some(now + SUSPECT_TIMEOUT));
        }
    }

    /// When `poll` next has something to do.
    pub fn due(&self) -> Option<Instant> {
        self.due.filter(|_| self.in_flight.is_none())
    }

    /// True if a ledger could be stored right now, ahead of the next renewal.
    pub fn can_store(&self) -> bool {
        self.leads() && self.in_flight.is_none() && self.failures == 0
    }

    /// The write to send, if one is due or the ledger is `urgent`. It must be answered by `written`.
    pub fn poll(&mut self, now: Instant, urgent: bool, ledger: impl FnOnce() -> Name) -> Option<LeaseWrite> {
        if self.due().is_none_or(|due| due > now) && !(urgent && self.can_store()) {
            return None;
        }
        let (version, ledger) = match (self.held_version, self.seen.as_ref()?) {
            (Some(version), _) => (Some(version), ledger()),
            (None, Some(lease)) => (Some(lease.version), lease.ledger.clone()),
            (None, None) => (None, Name::default()),
        };
        self.in_flight = Some(LeaseWrite { version, holder: self.identity.clone(), ledger, acquires: !self.leads() });
        self.in_flight.clone()
    }

    pub fn written(&mut self, answer: LeaseWriteResult, now: Instant) -> Option<TermChange> {
        let write = self.in_flight.take()?;
        if !write.acquires && !self.leads() {
            return None;
        }
        match answer {
            LeaseWriteResult::At(version) => {
                (self.held_version, self.has_led, self.failures) = (Some(version), true, 0);
                self.due = Some(now + RENEW_EVERY);
                Some(if write.acquires { TermChange::Gained { ledger: write.ledger } } else { TermChange::Renewed })
            }
            LeaseWriteResult::Conflict => {
                self.due = Some(now + self.wait_for_turn().max(self.back_off()));
                self.held_version.take().map(|_| TermChange::Lost)
            }
            LeaseWriteResult::Failed => {
                let pause = self.back_off();
                let retry = now + if self.leads() { pause.min(RENEW_EVERY) } else { pause };
                // The watch may have shown a live leader meanwhile.
                self.due = self.due.filter(|_| !self.leads()).max(Some(retry));
                None
            }
        }
    }

    /// The version at which a leader that is stopping may release the Lease.
    pub fn releasable(&self) -> Option<u64> {
        self.held_version
    }

    fn wait_for_turn(&mut self) -> Duration {
        match self.seen.as_ref().and_then(Option::as_ref) {
            None => Duration::ZERO,
            Some(lease) if lease.holder == self.identity => Duration::ZERO,
            Some(lease) if !self.has_led && lease.node() == &*self.node => Duration::ZERO,
            // With jitter, most agents of a large cluster see the winner before they send a write of their own.
            Some(lease) if lease.holder.is_empty() => Duration::from_millis(self.random.u64(..200)),
            Some(_) => LEASE_DURATION + Duration::from_millis(self.random.u64(..1_000)),
        }
    }

    fn back_off(&mut self) -> Duration {
        let pause = RETRY.pause(self.failures, &mut self.random);
        self.failures = self.failures.saturating_add(1);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn election(node: &str) -> Election {
        Election::new(node.into(), fastrand::Rng::with_seed(1))
    }

    fn held_by(holder: &str, version: u64) -> Option<LeaderLease> {
        Some(LeaderLease { version, holder: holder.into(), ledger: "left over".into() })
    }

    fn poll(election: &mut Election, now: Instant) -> Option<LeaseWrite> {
        election.poll(now, false, || "ours".into())
    }

    #[test]
    fn nothing_is_written_while_leases_cannot_be_listed() {
        let mut election = election("n1");
        assert_eq!((poll(&mut election, Instant::now()), election.due()), (None, None));
    }

    #[test]
    fn a_renewed_lease_is_respected_and_a_silent_one_is_taken_with_its_ledger() {
        let (mut election, start) = (election("n1"), Instant::now());
        election.observe(held_by("n2_a", 1), start);
        election.observe(held_by("n2_a", 2), start + LEASE_DURATION);
        assert_eq!(poll(&mut election, start + LEASE_DURATION * 3 / 2), None);

        let write = poll(&mut election, start + LEASE_DURATION * 3).unwrap();
        assert_eq!((write.version, &*write.ledger), (Some(2), "left over"));
        assert_eq!(
            election.written(LeaseWriteResult::At(3), start),
            Some(TermChange::Gained { ledger: "left over".into() })
        );
    }

    #[test]
    fn a_leader_on_a_lost_node_is_not_waited_out() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(held_by("n2_a", 1), now);
        election.suspect("n3", now);
        assert_eq!(poll(&mut election, now + SUSPECT_TIMEOUT), None);
        election.suspect("n2", now);
        assert!(poll(&mut election, now + SUSPECT_TIMEOUT).is_some());
    }

    #[test]
    fn a_restarted_leader_resumes_at_once_but_yields_to_a_second_agent_on_its_node() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(held_by("n1_before", 1), now);
        assert!(poll(&mut election, now).is_some());
        election.written(LeaseWriteResult::At(2), now);

        assert_eq!(election.observe(held_by("n1_double", 3), now), Some(TermChange::Lost));
        assert_eq!(poll(&mut election, now + RENEW_EVERY), None);
    }

    #[test]
    fn a_leader_outlasts_an_outage_but_not_a_conflict() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(None, now);
        poll(&mut election, now);
        election.written(LeaseWriteResult::At(1), now);
        for (later, answer, turn) in
            [(1, LeaseWriteResult::Failed, None), (2, LeaseWriteResult::Conflict, Some(TermChange::Lost))]
        {
            let now = now + RENEW_EVERY * later;
            assert_eq!(poll(&mut election, now).unwrap().version, Some(1));
            assert_eq!(election.written(answer, now), turn);
        }
    }
}
