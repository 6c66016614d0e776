//! Small clusters for the commands' unit tests.

use std::{net::IpAddr, sync::Arc, time::Duration};

use super::snapshot::{ClusterView, now};
use crate::{
    kubernetes::store::{Cluster, Kind, Object, Published, Update},
    model::{
        mac::Mac,
        network::Link,
        node::{Heartbeat, Node},
        report::{Entry, Forwarding, Profile, ReportBuilder, Status},
        service::{Service, ServiceKey},
        state::State,
    },
};

#[derive(Default)]
pub struct Fixture(Cluster);

pub fn ip(host: u8) -> IpAddr {
    IpAddr::from([198, 51, 100, host])
}

pub fn eth0() -> Link {
    let addresses = vec!["198.51.100.11/24".parse().unwrap()];
    let mac = Some(Mac([2, 0, 0, 0, 0, 1]));
    Link { index: 2, name: "eth0".into(), mac, carrier: true, addresses, default_v4: true, ..Link::default() }
}

impl Fixture {
    /// Call it first: the end of a list deletes what came before it.
    pub fn listed(mut self) -> Self {
        for kind in [Kind::Services, Kind::Nodes, Kind::Leases] {
            self.0.apply(Update::Listed(kind));
        }
        self
    }

    pub fn service(self, name: &str, hosts: &[u8]) -> Self {
        let key = ServiceKey::new("shop", name);
        let service =
            Service { key: key.clone(), external_ips: hosts.iter().copied().map(ip).collect(), ..Service::default() };
        self.with(Object::Service(key, Some(Arc::new(service))))
    }

    /// A node with a running agent that reports these states.
    pub fn agent(self, node: &str, states: &[(u8, State)]) -> Self {
        let mut report = ReportBuilder::default();
        let status = |state| Status { interface: Some("eth0".into()), ..Status::of(state) };
        let statuses = Vec::from_iter(states.iter().map(|(host, state)| (*host, status(*state))));
        for (host, status) in &statuses {
            report.add(Entry { address: ip(*host), status, term: 1, since: now() });
        }
        let report = Arc::new(report.finish(Profile {
            links: vec![eth0()],
            forwarding: Forwarding::Works,
            ..Profile::default()
        }));
        self.with(Object::Report(node.into(), Some(Published { report, moves: Vec::new() }))).silent_for(node, 0)
    }

    pub fn forwarding(self, node: &str, verdict: Forwarding) -> Self {
        let mut report = (*self.0.reports.get(node).unwrap().report).clone();
        report.profile.forwarding = verdict;
        self.with(Object::Report(node.into(), Some(Published { report: report.into(), moves: Vec::new() })))
    }

    pub fn silent_for(self, node: &str, seconds: u32) -> Self {
        let heartbeat = Heartbeat {
            renewed: i64::from(now() - seconds) * 1_000_000,
            timeout: Duration::from_secs(60),
            report_error: None,
        };
        self.with(Object::Heartbeat(node.into(), Some(heartbeat)))
    }

    pub fn report_refused(self, node: &str) -> Self {
        let heartbeat = self.0.heartbeats.get(node).cloned();
        let heartbeat = heartbeat.map(|heartbeat| Heartbeat { report_error: Some("refused".into()), ..heartbeat });
        self.with(Object::Heartbeat(node.into(), heartbeat))
    }

    pub fn restricted(self, node: &str, restriction: State) -> Self {
        self.node(Node { name: node.into(), restriction: Some(restriction), ..Node::default() })
    }

    pub fn node(self, node: Node) -> Self {
        self.with(Object::Node(node.name.clone(), Some(Arc::new(node))))
    }

    pub fn view(self) -> ClusterView {
        ClusterView::new(self.0, "extip-system")
    }

    pub fn with(mut self, object: Object) -> Self {
        self.0.apply(Update::Object(object));
        self
    }
}
