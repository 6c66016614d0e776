//! Brings the agents to a known, steady state, from which a fault can be judged.

use std::fmt::Display;
use std::time::{Duration, Instant};

use crate::{AGENT_NAMESPACE, Lab, Node, eventually, eventually_eq, ips};

const QUIET: Duration = Duration::from_millis(1500);
/// An agent's first verdict on forwarding takes three checks, and changes its report. Some agents never reach one.
const QUIET_WITHOUT_VERDICT: Duration = Duration::from_secs(6);

impl Lab {
    /// The path of the agents' Leases.
    pub fn leases(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{AGENT_NAMESPACE}/leases")
    }

    /// Waits until each running agent has published its state, and none has had more to say for a while.
    #[track_caller]
    pub fn settle(&self) {
        let (mut seen, mut since) = (Vec::new(), Instant::now());
        eventually("the agents' state Leases stop changing", || {
            let leases = self.api().list(&self.leases());
            let lease_of = |node: &Node| {
                let name = format!("extip-state-{}", node.name());
                leases.iter().find(|lease| lease["metadata"]["name"] == name).map(|lease| &lease["metadata"])
            };
            let running: Vec<_> = self.nodes().iter().filter(|node| node.agent().is_running()).map(lease_of).collect();
            let versions: Vec<_> = running.iter().map(|lease| lease.map(|it| it["resourceVersion"].clone())).collect();
            let have_verdicts = running.iter().flatten().all(|lease| {
                let report = lease["annotations"]["extip.io/report"].as_str().unwrap_or_default();
                report.contains(r#""forwarding":"#) && !report.contains("Unproven")
            });
            if versions != seen || versions.contains(&None) {
                (seen, since) = (versions, Instant::now());
            }
            since.elapsed() >= if have_verdicts { QUIET } else { QUIET_WITHOUT_VERDICT }
        });
    }

    /// Makes a Service whose addresses are all on one node, with nothing to draw them back there.
    #[track_caller]
    pub fn place(&self, node: &Node, service: &str, addresses: impl IntoIterator<Item = impl Display>) {
        let addresses = ips(addresses);
        let service = self.service(service).spec("ipFamilyPolicy", "PreferDualStack").external_ips(&addresses);
        service.clone().annotation("extip.io/preferred-nodes", node.name()).apply();
        self.eventually_only_on(node, &addresses);
        service.apply();
        self.settle();
    }

    /// Waits until this node, and no other, holds each of these.
    #[track_caller]
    pub fn eventually_only_on(&self, node: &Node, addresses: impl IntoIterator<Item = impl Display>) {
        let addresses = ips(addresses);
        eventually_eq(&format!("some addresses that are not on {node:?} alone"), Vec::new(), || {
            let mut placement = self.placement();
            let holders = addresses.iter().map(|address| (address, placement.remove(address).unwrap_or_default()));
            holders.filter(|(_, nodes)| *nodes != [node]).take(10).collect()
        });
    }
}
