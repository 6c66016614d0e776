//! Planned moves while every node lives: drains, a preferred node's return and a rebalance.

use extip_lab::*;

use super::cluster::{Cluster, Mode, addresses};
use super::load::Load;

#[scenario]
fn planned_keeps_connections_through_moves_and_restarts() {
    moves_and_restarts(&Cluster::start(Mode::Planned, ProxyMode::Newest, PodNetwork::Routed, 1));
}

#[scenario]
fn always_keeps_connections_through_moves_and_restarts() {
    moves_and_restarts(&Cluster::start(Mode::Always, ProxyMode::Iptables, PodNetwork::Vxlan, 1));
}

#[scenario]
fn a_connection_is_kept_where_an_earlier_one_from_the_same_port_has_closed() {
    let cluster = Cluster::start(Mode::Always, ProxyMode::Iptables, PodNetwork::Routed, 1);
    let (lab, targets) = (&cluster.lab, cluster.with_backend(|node| node == 3));
    lab.client().sysctl("ipv4/ip_local_port_range", "61000 61000");
    lab.client().sysctl("ipv4/tcp_tw_reuse", 1);
    let move_to = |node: usize| {
        cluster.prefer(Some(&format!("n{node}")));
        cluster.eventually_on(node);
    };

    let earlier = Load::idle("adopted by n2", lab.client(), &targets);
    move_to(2);
    cluster.eventually_drains(1, 0);
    earlier.assert_kept(Mode::Always);
    eventually_eq("the flows that n3 knows", Some(0.0), || lab.node(3).agent().metric("extip_flows_replicated"));
    move_to(1);
    cluster.eventually_no_node_drains();
    eventually_eq("n2's closed entries", Vec::<String>::new(), || {
        lab.node(2).flows_from(lab.client(), &addresses(&targets))
    });

    let later = Load::idle("from the same port", lab.client(), &targets);
    // The flows are not offered, so their packets meet whatever entries n2 still has.
    lab.node(3).agent().freeze();
    move_to(2);
    pause(0.5);
    later.assert_kept(Mode::Always);
}

#[scenario]
fn a_second_move_keeps_connections_while_the_first_holder_has_not_read_of_it() {
    let cluster = Cluster::start(Mode::Planned, ProxyMode::Newest, PodNetwork::Routed, 1);
    let (lab, n1) = (&cluster.lab, cluster.lab.node(1));
    let [drained, draining] = [cluster.with_backend(|node| node == 2), cluster.with_backend(|node| node == 3)];
    let [closing, open] = [&drained, &draining].map(|targets| Load::idle("opened on n1", lab.client(), targets));
    cluster.prefer(Some("n2"));
    cluster.eventually_on(2);
    cluster.eventually_drains(1, 8);
    lab.settle();

    // Its peers go on passing it the packets of both, and it hears of the next holder only on the link.
    n1.cut_from_api();
    closing.assert_kept(Mode::Planned);
    cluster.eventually_drains(1, 4);
    pause(1.0);
    let second = [&drained, &draining].map(|targets| Load::idle("opened on n2", lab.client(), targets));
    cluster.prefer(Some("n3"));
    cluster.eventually_on(3);
    pause(0.5);
    second.into_iter().rev().chain([open]).for_each(|load| load.assert_kept(Mode::Planned));

    n1.reconnect_to_api();
    cluster.eventually_no_node_drains();
}

fn moves_and_restarts(cluster: &Cluster) {
    let (lab, mode, targets) = (&cluster.lab, cluster.mode, &cluster.targets);
    let (client, n1, n2) = (lab.client(), lab.node(1), lab.node(2));
    cluster.eventually_no_node_drains();
    let forgotten = Load::idle("known to no node", client, &cluster.with_backend(|node| node == 3));
    lab.nodes().iter().for_each(|node| node.forget_flows());
    let of_pods = [n1, n2].map(|node| Load::idle(&format!("from the pod on {node:?}"), &node.pod(), targets));
    let untouched = Load::idle("idle through every move", client, targets);
    let first = Load::full("opened on n1", client, targets);

    cluster.extip(&["drain", "n1"]);
    cluster.eventually_on(2);
    first.assert_alive("after a drain");
    eventually("n1 counts the connections that depend on it", || cluster.draining(1) > Some(0.0));
    assert_tables_print(n2);
    forgotten.assert_reset();
    if mode == Mode::Always {
        let moved =
            || lab.nodes().iter().filter_map(|node| node.agent().metric("extip_flows_moved_total")).sum::<f64>();
        eventually("the moved flows are counted", || moved() > 0.0);
    }

    let second = Load::idle("opened on n2", client, targets);
    for node in [n1, n2] {
        node.agent().restart();
        first.assert_alive(&format!("after a restart on {node:?}"));
        node.agent().kill();
        node.agent().start();
        first.assert_alive(&format!("after the agent on {node:?} was killed"));
    }
    lab.settle();
    cluster.eventually_on(2);

    cluster.extip(&["drain", "n2"]);
    cluster.eventually_on(3);
    [&first, &second].iter().for_each(|load| load.assert_alive("after a second move"));

    let third = Load::idle("opened on n3", client, targets);
    cluster.extip(&["undrain", "n1"]);
    cluster.eventually_on(1);
    [&first, &second, &third].iter().for_each(|load| load.assert_alive("after the move back"));

    cluster.prefer(None);
    cluster.extip(&["undrain", "n2"]);
    lab.settle();
    cluster.extip(&["rebalance"]);
    lab.eventually_serves(addresses(targets));
    assert!(lab.nodes().iter().all(|node| !node.held().is_empty()), "{:?}", lab.placement());
    pause(1.0);
    [first, second, third, untouched].into_iter().for_each(|load| load.assert_kept(mode));

    // The pods' connections are still open, and depend on no holder.
    cluster.eventually_no_node_drains();
    of_pods.into_iter().for_each(|load| load.assert_kept(mode));
    for node in lab.nodes() {
        assert_eq!(node.agent().metric("extip_flows_dropped_total").unwrap_or(0.0), 0.0, "on {node:?}");
    }
}

fn assert_tables_print(node: &Node) {
    let ruleset = node.sh("nft list ruleset");
    for table in ["ip extip-connections", "ip6 extip-connections"] {
        assert!(ruleset.contains(&format!("table {table} {{")), "{ruleset}");
        // By itself, because nft complains of kube-proxy's iptables rules.
        let listing = try_run(node.command("nft").arg(format!("list table {table}")), "");
        assert_eq!((listing.code, &*listing.stderr), (Some(0), ""));
        assert!(!listing.stdout.contains("invalid type") && !listing.stdout.contains("unknown"), "{}", listing.stdout);
    }
}
