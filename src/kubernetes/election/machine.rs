//! Who leads, as a state machine: the Lease and the time go in, conditional writes come out.

use std::time::{Duration, Instant};

use crate::{
    model::{Name, leader::LeaderLease},
    support::backoff::Backoff,
};

const RENEW_EVERY: Duration = Duration::from_secs(3);
/// How long an unchanged Lease is respected, by our own clock.
pub const PATIENCE: Duration = Duration::from_secs(9);
const SUSPECT_PATIENCE: Duration = Duration::from_millis(700);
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
pub enum Written {
    At(u64),
    /// Someone else has changed the Lease.
    Conflict,
    /// It may or may not have landed.
    Failed,
}

/// What the answer to a write means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Turn {
    Gained {
        ledger: Name,
    },
    /// The ledger is stored, and no one else has led since `Gained`.
    Renewed,
    Lost,
}

/// A leader that cannot reach the API server goes on believing that it leads. So belief permits
/// nothing that must not happen twice: that needs a ledger and the `Renewed` that confirms it.
pub struct Election {
    node: Name,
    identity: Name,
    random: fastrand::Rng,
    /// The Lease as last watched; unset until it has been listed.
    seen: Option<Option<LeaderLease>>,
    /// While we lead, the version that our last write made.
    tenure: Option<u64>,
    /// Until it first leads, a process takes its own node's Lease for a predecessor's.
    has_led: bool,
    in_flight: Option<LeaseWrite>,
    due: Option<Instant>,
    failures: u32,
}

impl Election {
    pub fn new(node: Name, mut random: fastrand::Rng) -> Self {
        let identity = format!("{node}_{:016x}", random.u64(..)).into();
        let (seen, tenure, in_flight, due) = (None, None, None, None);
        Election { node, identity, random, seen, tenure, has_led: false, in_flight, due, failures: 0 }
    }

    pub fn leads(&self) -> bool {
        self.tenure.is_some()
    }

    /// Takes the Lease from the watch; unset if it does not exist.
    pub fn observe(&mut self, lease: Option<LeaderLease>, now: Instant) -> Option<Turn> {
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
        self.tenure.take().map(|_| Turn::Lost)
    }

    /// `node` seems to be lost. If it leads, it is given only a moment to renew.
    pub fn suspect(&mut self, node: &str, now: Instant) {
        if !self.leads() && self.seen.iter().flatten().any(|lease| lease.node() == node) {
            self.due = self.due.min(Some(now + SUSPECT_PATIENCE));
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
        let (version, ledger) = match (self.tenure, self.seen.as_ref()?) {
            (Some(version), _) => (Some(version), ledger()),
            (None, Some(lease)) => (Some(lease.version), lease.ledger.clone()),
            (None, None) => (None, Name::default()),
        };
        self.in_flight = Some(LeaseWrite { version, holder: self.identity.clone(), ledger, acquires: !self.leads() });
        self.in_flight.clone()
    }

    pub fn written(&mut self, answer: Written, now: Instant) -> Option<Turn> {
        let write = self.in_flight.take()?;
        if !write.acquires && !self.leads() {
            return None;
        }
        match answer {
            Written::At(version) => {
                (self.tenure, self.has_led, self.failures) = (Some(version), true, 0);
                self.due = Some(now + RENEW_EVERY);
                Some(if write.acquires { Turn::Gained { ledger: write.ledger } } else { Turn::Renewed })
            }
            Written::Conflict => {
                self.due = Some(now + self.wait_for_turn().max(self.back_off()));
                self.tenure.take().map(|_| Turn::Lost)
            }
            Written::Failed => {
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
        self.tenure
    }

    fn wait_for_turn(&mut self) -> Duration {
        match self.seen.as_ref().and_then(Option::as_ref) {
            None => Duration::ZERO,
            Some(lease) if lease.holder == self.identity => Duration::ZERO,
            Some(lease) if !self.has_led && lease.node() == &*self.node => Duration::ZERO,
            // Spread out, so that most of a large cluster sees the winner instead of losing to it.
            Some(lease) if lease.holder.is_empty() => Duration::from_millis(self.random.u64(..200)),
            Some(_) => PATIENCE + Duration::from_millis(self.random.u64(..1_000)),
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
        election.observe(held_by("n2_a", 2), start + PATIENCE);
        assert_eq!(poll(&mut election, start + PATIENCE * 3 / 2), None);

        let write = poll(&mut election, start + PATIENCE * 3).unwrap();
        assert_eq!((write.version, &*write.ledger), (Some(2), "left over"));
        assert_eq!(election.written(Written::At(3), start), Some(Turn::Gained { ledger: "left over".into() }));
    }

    #[test]
    fn a_leader_on_a_lost_node_is_not_waited_out() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(held_by("n2_a", 1), now);
        election.suspect("n3", now);
        assert_eq!(poll(&mut election, now + SUSPECT_PATIENCE), None);
        election.suspect("n2", now);
        assert!(poll(&mut election, now + SUSPECT_PATIENCE).is_some());
    }

    #[test]
    fn a_restarted_leader_resumes_at_once_but_does_not_fight_its_double() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(held_by("n1_before", 1), now);
        assert!(poll(&mut election, now).is_some());
        election.written(Written::At(2), now);

        assert_eq!(election.observe(held_by("n1_double", 3), now), Some(Turn::Lost));
        assert_eq!(poll(&mut election, now + RENEW_EVERY), None);
    }

    #[test]
    fn a_leader_outlasts_an_outage_but_not_a_conflict() {
        let (mut election, now) = (election("n1"), Instant::now());
        election.observe(None, now);
        poll(&mut election, now);
        election.written(Written::At(1), now);
        for (later, answer, turn) in [(1, Written::Failed, None), (2, Written::Conflict, Some(Turn::Lost))] {
            let now = now + RENEW_EVERY * later;
            assert_eq!(poll(&mut election, now).unwrap().version, Some(1));
            assert_eq!(election.written(answer, now), turn);
        }
    }
}
