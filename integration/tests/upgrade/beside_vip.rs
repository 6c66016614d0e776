//! This tree's `extip vip` beside the agents of b1b42c8, which take its addresses for their nodes' own.

use std::time::Duration;

use extip_lab::*;

use crate::old_binary;
use crate::vip_and_services::{Cluster, PORT};

#[scenario]
fn neither_disturbs_the_other() {
    let lab = Lab::builder(3).without_agents().start();
    let mut cluster = Cluster::start(&lab, &old_binary());
    cluster.assert_neither_disturbs_the_other();
    cluster.assert_cleanup_leaves_the_control_plane(lab.node(3));
}

/// With both reports showing the address, an old agent sends its IPv4 echoes from that address to that address.
#[scenario]
fn without_ipv6_a_services_address_stays_when_the_control_plane_leaves_its_holder() {
    let lab = Lab::builder(3).without_agents().start();
    let (n1, n2) = (lab.node(1), lab.node(2));
    let server = n1.serve_http(PORT);
    for node in lab.nodes() {
        node.sysctl("ipv6/conf/eth0/disable_ipv6", 1);
        node.vip().flags(["--address=198.51.100.10", "--check=http://127.0.0.1:6443/"]).spawn();
        node.agent().spawn_command(&mut node.agent().command(old_binary()));
    }
    lab.nodes().iter().for_each(|node| node.agent().wait_until_ready());
    eventually_eq("the holders", vec![n1], || lab.vip_holders(v4(10)));
    lab.place(n1, "web", [v4(50)]);

    let traffic = lab.client().traffic(v4(50));
    n1.cut_from_api();
    let _server = n2.serve_http(PORT);
    drop(server);
    eventually_eq("the holders", vec![n2], || lab.vip_holders(v4(10)));
    throughout(Duration::from_secs(5), "web stays", || lab.holders(v4(50)) == [n1]);
    assert!(lab.gateway().fetch(v4(10), PORT).is_some());
    traffic.assert_nothing_lost();

    let traffic = lab.client().traffic(v4(50));
    n1.vanish();
    lab.holder_among(lab.nodes_except(n1), v4(50));
    traffic.eventually_flows();
    println!("gap: {:?}", traffic.stop().longest_gap);
}
