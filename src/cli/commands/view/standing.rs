//! Works out each node's state for an address, since a report lists only what its node holds or refuses.

use std::net::IpAddr;

use super::snapshot::ClusterView;
use crate::{
    claims::rules,
    model::{Name, report::Report, state::State},
    placement::eligibility::{Eligibility, Fitness, Member},
};

/// A node whose agent is running, and whose report is up to date.
pub struct Contender<'a> {
    pub node: &'a Name,
    /// Unset if the node cannot hold the address at all.
    pub fitness: Option<Fitness>,
    /// Why it cannot, or would only as a last resort.
    pub obstacle: Option<State>,
}

impl ClusterView {
    /// In the order of their names.
    pub fn contenders(&self, address: IpAddr) -> Vec<Contender<'_>> {
        let rules = rules(&self.cluster, &self.claims, address);
        let reports: Vec<(&Name, &Report)> = self
            .running
            .iter()
            .filter(|node| self.is_current(node))
            .filter_map(|node| Some((node, self.report(node)?)))
            .collect();
        let eligibility = Eligibility::new(address, &rules, reports.iter().map(|(_, report)| &report.profile));
        let contender = |(node, report): (_, &Report)| {
            let name: &Name = node;
            let member =
                Member { name, node: self.cluster.nodes.get(name).map(|node| &**node), profile: &report.profile };
            let refusal = report.get(address).map(|entry| entry.status.state).filter(|state| state.is_refusal());
            let (fitness, obstacle) = match (eligibility.of(member), refusal) {
                // `NoEligibleNode` describes the cluster, and does not say why this node is ineligible.
                (Err(state), None | Some(State::NoEligibleNode | State::NoLocalEndpoint)) => (None, Some(state)),
                (_, Some(refusal)) => (None, Some(refusal)),
                (Ok(standing), None) if report.profile.cut_off.contains(&standing.link.name) => {
                    (None, Some(State::Unreachable))
                }
                (Ok(standing), None) => (Some(standing.fitness), standing.restriction),
            };
            Contender { node, fitness, obstacle }
        };
        reports.into_iter().map(contender).collect()
    }
}
