//! Troubles that are no reason to move an address, or to lose a packet.

use std::net::IpAddr;
use std::thread::available_parallelism;

use extip_lab::*;

/// Outages of minutes are run in seconds, against a lifetime shortened in proportion.
const SHORT_LIFETIME: &str = "--address-lifetime=10s";

#[scenario]
fn restarting_agents_in_turn_or_at_once_loses_nothing() {
    let lab = Lab::with_nodes(3);
    undisturbed(&lab, || {
        for node in lab.nodes() {
            node.agent().restart();
            node.agent().kill();
            pause(1.0);
            node.agent().start();
        }
        lab.nodes().iter().for_each(|node| assert!(node.agent().stop().success()));
        lab.start_agents();
        lab.nodes().iter().for_each(|node| node.agent().kill());
        pause(1.0);
        lab.start_agents();
    });
}

#[scenario]
fn an_agent_that_is_back_within_three_fifths_of_the_lifetime_loses_nothing() {
    let lab = Lab::builder(3).flags(["--address-lifetime=30s"]).start();
    undisturbed(&lab, || {
        lab.node(1).agent().kill();
        pause(18.0);
        lab.node(1).agent().start();
    });
}

#[scenario]
fn an_api_outage_longer_than_the_lifetime_loses_nothing_even_with_restarts() {
    let lab = Lab::builder(3).flags([SHORT_LIFETIME]).start();
    undisturbed(&lab, || {
        lab.control_plane().stop();
        pause(5.0);
        lab.node(1).agent().stop();
        lab.node(1).agent().spawn();
        lab.node(2).agent().kill();
        lab.node(2).agent().spawn();
        pause(15.0);
        lab.control_plane().start();
        lab.start_agents();
    });
}

#[scenario]
fn a_holder_cut_off_from_the_api_server_keeps_its_addresses() {
    let lab = Lab::builder(3).flags([SHORT_LIFETIME]).start();
    undisturbed(&lab, || {
        lab.node(1).cut_from_api();
        pause(15.0);
        lab.node(1).reconnect_to_api();
        let heartbeat = || lab.api().get(&format!("{}/extip-node-n1", lab.leases()));
        let stale = heartbeat();
        eventually("it renews its Lease again", || heartbeat() != stale);
    });
}

#[scenario]
fn the_only_eligible_node_serves_through_etcd_stalls_and_its_agents_death() {
    let addresses = [v4(50), v6(0x50)];
    let lab = Lab::builder(2).flags(["--address-lifetime=6s"]).start();
    let selector = "kubernetes.io/hostname=n1";
    lab.service("web").external_ips(addresses).annotation("extip.io/node-selector", selector).apply();
    lab.eventually_only_on(lab.node(1), addresses);
    lab.settle();
    let (recorder, streams) = (lab.record(), addresses.map(|address| lab.client().traffic(address)));

    for _ in 0..3 {
        lab.control_plane().freeze_etcd();
        pause(3.0);
        lab.control_plane().thaw_etcd();
        pause(1.0);
    }
    lab.node(1).agent().kill();
    pause(8.0);

    recorder.assert_nothing_moved();
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
}

#[scenario]
fn nothing_moves_when_a_node_joins_returns_or_is_cordoned() {
    let lab = Lab::builder(3).without_agents().without_node_objects().start();
    let newcomer = lab.node(3);
    for node in lab.nodes_except(newcomer) {
        node.register();
        node.agent().start();
    }
    undisturbed(&lab, || {
        newcomer.register();
        newcomer.agent().start();
        lab.settle();

        newcomer.power_off();
        pause(1.0);
        newcomer.reappear();
        newcomer.agent().start();
        lab.settle();

        lab.node(1).set_cordoned(true);
        lab.node(2).set_condition("Ready", false);
    });
}

#[scenario]
fn nothing_moves_under_packet_loss_stalls_and_busy_cores() {
    let lab = Lab::with_nodes(3);
    spread_addresses(&lab);
    let recorder = lab.record();

    lab.lose_packets(10);
    pause(25.0);
    for node in lab.nodes() {
        node.agent().freeze();
        pause(1.0);
        node.agent().thaw();
    }
    let cores = available_parallelism().unwrap().get();
    let _spinners: Vec<_> = (0..cores).map(|_| Worker::repeat(std::hint::spin_loop)).collect();
    pause(5.0);

    recorder.assert_nothing_moved();
}

/// Addresses are spread over the nodes and under traffic. `trouble` must move none and lose nothing.
fn undisturbed(lab: &Lab, trouble: impl FnOnce()) {
    let streams: Vec<_> = spread_addresses(lab).iter().map(|address| lab.client().traffic(address)).collect();
    let recorder = lab.record();

    trouble();

    lab.settle();
    recorder.assert_nothing_moved();
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
}

/// Gives every running agent some addresses, and returns one of each family from the first two nodes.
fn spread_addresses(lab: &Lab) -> [IpAddr; 4] {
    let watched = [v4(50), v6(0x50), v4(51), v6(0x51)];
    lab.place(lab.node(1), "first", &watched[..2]);
    lab.service("many").external_ips((60..80).map(v4)).apply();
    lab.place(lab.node(2), "second", &watched[2..]);
    lab.eventually_serves((60..80).map(v4));
    watched
}
