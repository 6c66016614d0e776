//! Owns the election and the allocator, and passes each one's results to the other. It does no I/O.

use std::time::Instant;

use tracing::info;

use crate::{
    ipam::{Allocator, AllocatorAction},
    kubernetes::{
        election::{Election, LeaderLease, LeaseWrite, LeaseWriteResult, TermChange},
        store::{Change, Cluster},
    },
    model::{Name, report::Report, state::Cause},
};

pub struct LeaderCandidate {
    pub allocator: Allocator,
    node: Name,
    election: Election,
}

pub enum LeaderAction {
    /// Write the leader's Lease, and call `lease_written`.
    WriteLease(LeaseWrite),
    Allocator(AllocatorAction),
}

impl LeaderCandidate {
    pub fn new(node: Name, allocator: Allocator, random: fastrand::Rng) -> Self {
        LeaderCandidate { allocator, election: Election::new(node.clone(), random), node }
    }

    pub fn election(&self) -> &Election {
        &self.election
    }

    pub fn changed(&mut self, cluster: &Cluster, change: &Change, now: Instant) {
        self.allocator.changed(cluster, change, now);
        if let Change::Report { node, old: Some(old) } = change
            && *node == self.node
            && let Some(leader) = self.lost_leader(cluster, old)
        {
            self.election.suspect(leader, now);
        }
    }

    /// Takes the leader's Lease from the watch, or `None` if it does not exist.
    pub fn observe_lease(&mut self, lease: Option<LeaderLease>, now: Instant) {
        let change = self.election.observe(lease, now);
        self.follow(change);
    }

    pub fn lease_written(&mut self, result: LeaseWriteResult, now: Instant) {
        let change = self.election.written(result, now);
        self.follow(change);
    }

    /// Call it after any other method, and when `due` comes.
    pub fn poll(&mut self, cluster: &Cluster, now: Instant) -> Vec<LeaderAction> {
        let actions = self.allocator.poll(cluster, now).into_iter().map(LeaderAction::Allocator);
        // Status writes wait until the ledger is stored, so they bring the next renewal forward.
        let urgent = self.allocator.store_due(now).is_some_and(|due| due <= now);
        let write = self.election.poll(now, urgent, || self.allocator.ledger_to_store(now));
        actions.chain(write.map(LeaderAction::WriteLease)).collect()
    }

    pub fn due(&self, now: Instant) -> Option<Instant> {
        let store = self.allocator.store_due(now).filter(|_| self.election.can_store());
        [self.election.due(), store, self.allocator.due(now)].into_iter().flatten().min()
    }

    fn follow(&mut self, change: Option<TermChange>) {
        let node = &*self.node;
        match change {
            Some(TermChange::Gained { ledger }) => {
                info!(node, "leading: this agent assigns addresses from pools, and sends Events and webhooks");
                self.allocator.start_term(&ledger);
            }
            Some(TermChange::Renewed) => self.allocator.ledger_stored(),
            Some(TermChange::Lost) => {
                info!(node, "no longer leading");
                self.allocator.end_term();
            }
            None => {}
        }
    }

    /// The leader's node, if this node has just taken an address from it because it stopped answering.
    ///
    /// This reads our report as the watch returned it, so a node that cannot reach the API server suspects no one.
    fn lost_leader<'a>(&self, cluster: &'a Cluster, old: &Report) -> Option<&'a str> {
        let leader = cluster.leader()?.node();
        let (ours, theirs) = (&cluster.reports.get(&self.node)?.report, &cluster.reports.get(leader)?.report);
        let taken_over = |address| {
            ours.holding(address).is_some_and(|entry| entry.status.cause == Some(Cause::NodeLost))
                && old.holding(address).is_none()
                && theirs.holding(address).is_some()
        };
        (leader != &*self.node && old.differences(ours).any(taken_over)).then_some(leader)
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use super::*;
    use crate::{
        kubernetes::store::{Object, Published, Update},
        model::{
            report::{Entry, Profile, ReportBuilder, Status},
            state::State,
        },
    };

    /// A report that holds one address for `cause`, or else nothing.
    fn report(node: &str, cause: Option<Cause>) -> Object {
        let (status, mut report) = (Status { cause, ..Status::of(State::Held) }, ReportBuilder::default());
        if cause.is_some() {
            report.add(Entry { address: [198, 51, 100, 7].into(), status: &status, term: 1, since: 1 });
        }
        let report = Arc::new(report.finish(Profile::default()));
        Object::Report(node.into(), Some(Published { report, moves: Vec::new() }))
    }

    #[test]
    fn only_a_takeover_from_the_leaders_lost_node_shortens_the_wait_for_its_lease() {
        for (holder, cause, competes) in
            [("n1", Cause::NodeLost, true), ("n1", Cause::Drained, false), ("n3", Cause::NodeLost, false)]
        {
            let (mut cluster, now) = (Cluster::default(), Instant::now());
            let mut candidate =
                LeaderCandidate::new("n2".into(), Allocator::new(Default::default()), fastrand::Rng::new());
            let lease = Some(LeaderLease { version: 1, holder: "n1_0".into(), ledger: "".into() });
            candidate.observe_lease(lease.clone(), now);
            let before = [Object::Leader((), lease), report("n1", None), report("n2", None)];
            for object in before.into_iter().chain([report(holder, Some(Cause::New)), report("n2", Some(cause))]) {
                cluster
                    .apply(Update::Object(object))
                    .iter()
                    .for_each(|change| candidate.changed(&cluster, change, now));
            }
            assert_eq!(
                !candidate.poll(&cluster, now + Duration::from_secs(1)).is_empty(),
                competes,
                "{holder} {cause}"
            );
        }
    }
}
