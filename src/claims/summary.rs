//! The cluster-wide state of an address, from the nodes' reports.

use std::{cmp::Reverse, net::IpAddr};

use crate::{
    kubernetes::store::Cluster,
    model::{Name, report::Entry, state::State},
};

#[derive(Debug)]
pub struct Summary<'a> {
    pub state: State,
    /// One node, or all that hold an every-node address, by name. Empty if it is not served.
    pub holders: Vec<&'a Name>,
    /// The report that `state` comes from, and whose it is. Unset for `Pending`.
    pub source: Option<(&'a Name, Entry<'a>)>,
}

/// A report outlives its agent, so those of nodes for which `agent_runs` is false count last.
pub fn summarise(cluster: &Cluster, address: IpAddr, agent_runs: impl Fn(&Name) -> bool) -> Summary<'_> {
    let entries = cluster.reports.iter().filter_map(|(node, published)| {
        let entry = published.report.get(address)?;
        Some((node, entry, published.report.is_cut_off(entry)))
    });
    let holding = entries.clone().filter(|(_, entry, _)| entry.status.state.is_held());
    let holder =
        holding.clone().max_by_key(|(node, entry, cut_off)| (!cut_off, entry.term, agent_runs(node), Reverse(*node)));
    let refusals = entries.filter(|(node, entry, _)| !entry.status.state.is_held() && agent_runs(node));
    let refusal = refusals.min_by_key(|(_, entry, _)| (entry.status.state, entry.since));

    let source = match holder {
        Some((node, ..)) if agent_runs(node) => holder,
        // The holder's agent is down. Its kernel probably still serves the address, unless a running agent refuses it.
        _ => refusal.or(holder),
    };
    let Some((node, entry, _)) = source else {
        return Summary { state: State::Pending, holders: Vec::new(), source: None };
    };
    let holders = match entry.status {
        status if !status.state.is_held() => Vec::new(),
        status if status.every_node => holding.map(|(node, ..)| node).collect(),
        _ => vec![node],
    };
    let state = if agent_runs(node) { entry.status.state } else { State::AgentDown };
    Summary { state, holders, source: Some((node, entry)) }
}
