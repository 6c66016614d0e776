//! The cluster's objects at one moment, and which agents were running then.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::{
    claims::{Claims, Summary, fails_to_forward, summarise},
    kubernetes::store::{Cluster, Kind},
    model::{Name, node::Heartbeat, report::Report, state::State},
};

/// The kinds of object that decide where an address may be.
pub const ALL_KINDS: [Kind; 5] = [Kind::Services, Kind::Leases, Kind::Nodes, Kind::EndpointSlices, Kind::AddressPools];

#[derive(Default)]
pub struct ClusterView {
    pub cluster: Cluster,
    pub claims: Claims,
    /// The nodes whose agents are running.
    pub running: BTreeSet<Name>,
    /// Where the Leases were looked for.
    pub namespace: String,
}

impl ClusterView {
    pub fn new(cluster: Cluster, namespace: &str) -> ClusterView {
        let fresh = cluster.heartbeats.iter().filter(|(_, heartbeat)| heartbeat_age(heartbeat) <= heartbeat.timeout);
        let running = fresh.map(|(node, _)| node.clone()).collect();
        ClusterView { claims: Claims::of(&cluster), cluster, running, namespace: namespace.to_owned() }
    }

    pub fn summary(&self, address: IpAddr) -> Summary<'_> {
        let mut summary = summarise(&self.cluster, address, |node| self.is_current(node));
        let is_unknown = match summary.source {
            Some((node, _)) => self.running.contains(node) && !self.is_current(node),
            // The address may be on a node whose report is stale.
            None => self.stale_reports().next().is_some(),
        };
        if is_unknown {
            summary.state = State::StaleReport;
        }
        summary
    }

    /// The node's agent is running, and its report is up to date.
    pub fn is_current(&self, node: &str) -> bool {
        self.running.contains(node) && self.report_error(node).is_none()
    }

    /// The node's running agent finds that it does not forward Services' traffic, and it is meant to.
    pub fn fails_to_forward(&self, node: &str) -> bool {
        let verdict = self.report(node).filter(|_| self.is_current(node)).map(|report| report.profile.forwarding);
        verdict.is_some_and(|verdict| fails_to_forward(&self.cluster, verdict, |node| self.is_current(node)))
    }

    /// A sentence that says why the node's report is not to be believed.
    pub fn stale_report(&self, node: &str) -> Option<String> {
        Some(format!("the report of {node} is stale: {}", self.report_error(node)?))
    }

    /// `stale_report` for each running agent that has one.
    pub fn stale_reports(&self) -> impl Iterator<Item = String> {
        self.running.iter().filter_map(|node| self.stale_report(node))
    }

    fn report_error(&self, node: &str) -> Option<&str> {
        let is_missing = || self.running.contains(node) && self.report(node).is_none();
        let error = self.cluster.heartbeats.get(node)?.report_error.as_deref();
        error.or_else(|| is_missing().then_some("its agent runs, but no report that can be read is stored"))
    }

    /// Unset if no node holds the address, or every node may.
    pub fn sole_holder(&self, address: IpAddr) -> Option<&Name> {
        let (node, entry) = self.summary(address).source?;
        (entry.status.state.is_held() && !entry.status.every_node).then_some(node)
    }

    pub fn report(&self, node: &str) -> Option<&Report> {
        self.cluster.reports.get(node).map(|published| &*published.report)
    }

    /// What the node's running agent says of itself; other nodes may say the same during a move.
    pub fn claims_to_hold(&self, node: &str, address: IpAddr) -> bool {
        self.running.contains(node) && self.report(node).is_some_and(|report| report.holding(address).is_some())
    }

    /// What to do about addresses that no report mentions.
    pub fn why_unreported(&self) -> String {
        let namespace = &self.namespace;
        if self.cluster.heartbeats.iter().next().is_none() {
            format!(
                "no agent has a Lease in the namespace {namespace}; install extip, let it write Leases, or set \
                 --namespace to where it runs"
            )
        } else if self.running.is_empty() {
            format!("no agent is running; see kubectl -n {namespace} get pods, and check this machine's clock")
        } else {
            "if this lasts, the agents are leaving the Service alone; check their --namespaces, --selector, \
             --skip-services, --require-class and --dry-run"
                .to_owned()
        }
    }
}

/// Seconds since 1970.
pub fn now() -> u32 {
    since_1970().as_secs().try_into().unwrap_or(u32::MAX)
}

/// The time since the last renewal. It assumes that our clock agrees with the node's.
pub fn heartbeat_age(heartbeat: &Heartbeat) -> Duration {
    since_1970().saturating_sub(Duration::from_micros(heartbeat.renewed.try_into().unwrap_or(0)))
}

fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
