//! Tells placement which agents renew their Leases, at a cost that does not grow with the square of the nodes.
//!
//! The leader watches every heartbeat. With each of its own it writes a summary, which names the nodes that have not
//! renewed since the last. The other agents read only that. Whenever it is late or absent, as under a leader of an older
//! release, they watch the heartbeats themselves.

use std::{collections::BTreeSet, mem::take, time::Duration};

use super::Pipeline;
use crate::{
    kubernetes::store::Kind,
    model::{Name, node::HeartbeatSummary},
    placement::{Event, Moment},
};

/// How much later than its round a summary may come. The more agents would start to watch, the longer they wait,
/// because their requests slow an API server that is already slow.
const LEAST_GRACE: Duration = Duration::from_secs(2);
const GRACE_PER_PEER: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Heartbeats {
    /// Set while this agent leads.
    summarizer: Option<Summarizer>,
    trusted_until: Moment,
}

#[derive(Default)]
struct Summarizer {
    /// When this round began, and who has renewed since. Unset before the first.
    round: Option<(Moment, BTreeSet<Name>)>,
    summary: Option<HeartbeatSummary>,
    /// Missing for more than this round. Agents may have given up on these, so their return cannot wait for the next.
    long_missing: BTreeSet<Name>,
    is_unwritten: bool,
}

impl Heartbeats {
    pub fn set_leading(&mut self, leads: bool) {
        if leads != self.summarizer.is_some() {
            *self = Heartbeats { summarizer: leads.then(Summarizer::default), trusted_until: Moment::START };
        }
    }

    /// Unset while this agent must watch the heartbeats itself.
    pub fn summary_is_trusted_until(&self, now: Moment) -> Option<Moment> {
        (now < self.trusted_until).then_some(self.trusted_until)
    }

    /// The summary to store, if it has changed. The inner `None` withdraws it.
    pub fn take_unwritten(&mut self) -> Option<Option<HeartbeatSummary>> {
        let summarizer = self.summarizer.as_mut()?;
        take(&mut summarizer.is_unwritten).then(|| summarizer.summary.clone())
    }
}

impl Summarizer {
    fn peer_renewed(&mut self, node: &Name) {
        self.round.iter_mut().for_each(|(_, renewed)| _ = renewed.insert(node.clone()));
        if let Some(summary) = self.summary.as_mut().filter(|_| self.long_missing.remove(node)) {
            self.is_unwritten |= summary.missing.remove(node);
        }
    }

    fn publish(&mut self, summary: Option<HeartbeatSummary>) {
        self.long_missing = match (&self.summary, &summary) {
            (Some(old), Some(new)) => &old.missing & &new.missing,
            (None, Some(first)) => first.missing.clone(),
            (_, None) => BTreeSet::new(),
        };
        self.is_unwritten |= self.summary != summary;
        self.summary = summary;
    }
}

impl Pipeline {
    pub fn needs_heartbeats(&self) -> bool {
        self.heartbeats.summary_is_trusted_until(self.now).is_none()
    }

    pub(super) fn heartbeat_changed(&mut self, node: &Name) {
        let Some((round, timeout)) = self.cluster.heartbeats.get(node).map(|it| (it.renewed, it.timeout)) else {
            return;
        };
        // A list does not say how long ago the renewal was.
        if self.cluster.is_listing(Kind::Heartbeats) {
            return self.tell(Event::HeartbeatListed(node.clone(), timeout));
        }
        self.tell(Event::Heartbeat(node.clone(), timeout));
        if *node == self.node {
            self.end_round(round, timeout);
        } else if let Some(summarizer) = &mut self.heartbeats.summarizer {
            summarizer.peer_renewed(node);
        }
    }

    /// The leader's own renewal ends one round and begins the next.
    fn end_round(&mut self, round: i64, timeout: Duration) {
        let Some(mut summarizer) = self.heartbeats.summarizer.take() else { return };
        if let Some((began, renewed)) = summarizer.round.replace((self.now, BTreeSet::from([self.node.clone()]))) {
            let reported = self.cluster.reports.iter().map(|(node, _)| node);
            let missing = reported.filter(|node| !renewed.contains(*node)).cloned().collect();
            // Agents would take a renewal from before an API outage for a recent one.
            let is_valid = self.now <= self.round_deadline(began) && self.can_summarize(timeout);
            summarizer.publish(is_valid.then_some(HeartbeatSummary { round, timeout, missing }));
        }
        self.heartbeats.summarizer = Some(summarizer);
    }

    fn round_deadline(&self, began: Moment) -> Moment {
        let placement = self.placement.view();
        began + longest_round(placement.heartbeat_period(), placement.peers().count())
    }

    /// Withdraws the summary at once if it no longer tells the whole story.
    pub(super) fn check_summary(&mut self) {
        let published = self.heartbeats.summarizer.as_ref().and_then(|summarizer| summarizer.summary.as_ref());
        if published.is_some_and(|summary| !self.can_summarize(summary.timeout)) {
            self.heartbeats.summarizer.iter_mut().for_each(|summarizer| summarizer.publish(None));
        }
    }

    /// A summary has no room for an agent whose report is stale or deleted, or whose Lease has another duration.
    fn can_summarize(&self, timeout: Duration) -> bool {
        let placement = self.placement.view();
        let is_ordinary = |node: &Name| {
            let heartbeat = self.cluster.heartbeats.get(node);
            self.cluster.reports.get(node).is_some()
                && heartbeat.is_some_and(|it| it.timeout == timeout && it.report_error.is_none())
        };
        let mut running = placement.peers().map(|(node, ..)| node).filter(|node| placement.agent_runs(node));
        placement.peers().next().is_some()
            && placement.knows_every_peer()
            && is_ordinary(&self.node)
            && running.all(is_ordinary)
    }

    pub(super) fn summary_changed(&mut self, old: Option<&HeartbeatSummary>) {
        // A summary in a list may be of any age.
        if self.heartbeats.summarizer.is_some() || self.cluster.is_listing(Kind::Leases) {
            return;
        }
        let Some(new) = self.cluster.summary.get(&()).cloned() else {
            self.heartbeats.trusted_until = Moment::START;
            return;
        };
        match old.filter(|old| old.round == new.round) {
            Some(old) => (&old.missing - &new.missing)
                .into_iter()
                .for_each(|node| self.tell(Event::Heartbeat(node, new.timeout))),
            None => {
                self.heartbeats.trusted_until = self.round_deadline(self.now);
                self.tell(Event::HeartbeatRound(new));
            }
        }
    }
}

/// The grace stops at half a period, well before the Leases that the last summary renewed would seem to run out.
fn longest_round(period: Duration, peers: usize) -> Duration {
    let grace = GRACE_PER_PEER.saturating_mul(peers.try_into().unwrap_or(u32::MAX));
    period + grace.min(period / 2).max(LEAST_GRACE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_larger_cluster_waits_longer_for_a_summary_up_to_half_a_period() {
        let seconds = |period, peers| longest_round(Duration::from_secs(period), peers).as_secs();
        assert_eq!([2, 100, 200, 250, 5_000].map(|peers| seconds(10, peers)), [12, 12, 14, 15, 15]);
        assert_eq!(seconds(3, 5_000), 5);
    }
}
