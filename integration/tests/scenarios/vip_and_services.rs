//! Three nodes that each run an agent and `extip vip`. The tests of b1b42c8's agents share this file.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use extip_lab::*;

/// They sort before the nodes' own addresses, and are the first of the pool.
pub const CONTROL_PLANE: [IpAddr; 2] = [v4(10), v6(0x10)];
pub const WEB: [IpAddr; 2] = [v4(50), v6(0x50)];
pub const PORT: u16 = 6443;

pub struct Cluster<'a> {
    lab: &'a Lab,
    agent: PathBuf,
    /// Each node's stand-in for its API server.
    servers: Vec<Option<Worker>>,
}

impl<'a> Cluster<'a> {
    /// The control plane's addresses and those of the Service `web` all start on n1.
    pub fn start(lab: &'a Lab, agent: &Path) -> Self {
        let mut cluster = Cluster { lab, agent: agent.to_owned(), servers: vec![None, None, None] };
        lab.define_pools();
        lab.pool("lan", json!({ "addresses": ["198.51.100.10", "2001:db8::10"] }));
        for node in lab.nodes() {
            node.vip().flags(["--address=198.51.100.10,2001:db8::10", "--check=http://127.0.0.1:6443/"]).spawn();
        }
        lab.nodes().iter().for_each(|node| cluster.start_agent(node));
        cluster.move_control_plane_to(lab.node(1));
        lab.place(lab.node(1), "web", WEB);
        cluster
    }

    pub fn start_agent(&self, node: &Node) {
        node.agent().spawn_command(&mut node.agent().command(&self.agent));
        node.agent().wait_until_ready();
    }

    /// Leaves `node` with the only server that runs.
    pub fn move_control_plane_to(&mut self, node: &Node) {
        for (other, server) in self.lab.nodes().iter().zip(&mut self.servers) {
            *server = (other == node).then(|| server.take().unwrap_or_else(|| node.serve_http(PORT)));
        }
        self.eventually_only_served_by(node);
    }

    #[track_caller]
    pub fn eventually_only_served_by(&self, node: &Node) {
        for address in CONTROL_PLANE {
            eventually_eq(&format!("the holders of {address}"), vec![node], || self.lab.vip_holders(address));
            // Not from the client: a fetch empties the neighbour cache, which can drop a packet of its traffic.
            eventually(&format!("{address} serves"), || self.lab.gateway().fetch(address, PORT).is_some());
        }
    }

    /// Restarts, moves and a failover of each side, while Services ask for the control plane's addresses.
    pub fn assert_neither_disturbs_the_other(&mut self) {
        let lab = self.lab;
        let (n1, n2, n3, client) = (lab.node(1), lab.node(2), lab.node(3), lab.client());
        let waiting = lab.service("waiting").load_balancer().dual_stack();
        waiting.apply();
        lab.service("rival").spec("ipFamilyPolicy", "PreferDualStack").external_ips(CONTROL_PLANE).apply();
        lab.eventually_warns(&waiting, "PoolExhausted", "");
        let assert_left_alone = || {
            assert_eq!(waiting.ingress(), [].into());
            assert!(CONTROL_PLANE.iter().all(|address| lab.holders(address).is_empty()));
        };

        let (web, control_plane) = (WEB.map(|it| client.traffic(it)), CONTROL_PLANE.map(|it| client.traffic(it)));
        n1.agent().stop();
        self.start_agent(n1);
        n1.vip().restart();
        lab.settle();
        control_plane.into_iter().for_each(Traffic::assert_nothing_lost);

        // n1's report goes on showing what it had, as it does when its own API server is the one that failed.
        n1.cut_from_api();
        self.move_control_plane_to(n2);
        throughout(std::time::Duration::from_secs(3), "web stays", || WEB.iter().all(|it| lab.holders(it) == [n1]));
        n1.reconnect_to_api();
        self.move_control_plane_to(n1);
        web.into_iter().for_each(Traffic::assert_nothing_lost);
        lab.eventually_only_on(n1, WEB);
        for node in lab.nodes() {
            assert_eq!(node.agent().lines_with(&["stopped answering"]), [""; 0]);
            let repairs = [node.agent(), node.vip()].map(|it| it.lines_with(&["restoring the port guard"]));
            assert_eq!(repairs.concat(), [""; 0]);
        }
        assert_left_alone();

        // Both fail over at once.
        self.servers[2] = Some(n3.serve_http(PORT));
        lab.settle();
        let (web, control_plane) = (WEB.map(|it| client.traffic(it)), CONTROL_PLANE.map(|it| client.traffic(it)));
        n1.vanish();
        WEB.iter().for_each(|address| _ = lab.holder_among([n2, n3], address));
        web.iter().chain(&control_plane).for_each(Traffic::eventually_flows);
        println!("gaps: {:?}", Vec::from_iter(web.into_iter().chain(control_plane).map(|it| it.stop().longest_gap)));
        n1.reappear();
        self.move_control_plane_to(n3);
        lab.eventually_serves(WEB);
        client.eventually_reaches(WEB);
        assert_left_alone();
    }

    /// The agent's `cleanup` on the node that holds the control plane's addresses.
    pub fn assert_cleanup_leaves_the_control_plane(&self, node: &Node) {
        let traffic = CONTROL_PLANE.map(|address| self.lab.client().traffic(address));
        node.agent().stop();
        run(node.command(&self.agent).arg("cleanup"), "");
        assert_eq!(node.held(), [].into());
        assert_eq!(node.sh("nft list tables").trim(), "table inet extip-vip");
        assert_eq!(reservations(node), 2);
        self.eventually_only_served_by(node);
        traffic.into_iter().for_each(Traffic::assert_nothing_lost);
    }
}

pub fn reservations(node: &Node) -> usize {
    node.sh("ip -4 rule; ip -6 rule").matches("232232:").count()
}
