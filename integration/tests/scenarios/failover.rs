//! A holder is lost, and another node takes over. The benchmark judges the gaps that these print.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

#[scenario]
fn a_vanished_holder_is_replaced_and_takes_nothing_back() {
    let lab = Lab::with_nodes(3);
    lose_and_regain(&lab, ADDRESSES, Node::vanish, Node::reappear);
    lose_and_regain(&lab, [v4(51), v6(0x51)], |node| node.detach(), |node| node.attach());
}

#[scenario]
fn a_holder_without_carrier_releases_and_is_replaced() {
    let lab = Lab::with_nodes(3);
    let pull_cable = |node: &Node| {
        node.lose_carrier();
        node.eventually_holds_nothing();
    };
    lose_and_regain(&lab, ADDRESSES, pull_cable, |node| node.regain_carrier());
}

#[scenario]
fn two_nodes_fail_over_with_a_gateway_and_without() {
    let lab = Lab::with_nodes(2);
    lose_and_regain(&lab, ADDRESSES, Node::vanish, Node::reappear);

    lab.gateway().detach();
    lose_and_regain(&lab, [v4(51), v6(0x51)], Node::vanish, Node::reappear);
}

#[scenario]
fn failover_needs_no_api_server() {
    let lab = Lab::with_nodes(3);
    let others = [v4(51), v6(0x51)];
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.place(lab.node(2), "other", others);
    lab.control_plane().stop();

    let successors = fail_over(&lab, ADDRESSES, &[lab.node(1)], Node::vanish);
    lab.node(1).reappear();
    assert_stays(&lab, ADDRESSES, successors);

    let successors = fail_over(&lab, others, &[lab.node(2)], |node| node.lose_carrier());
    lab.node(2).regain_carrier();
    assert_stays(&lab, others, successors);

    let recorder = lab.record();
    lab.control_plane().start();
    lab.service("later").external_ips([v4(99)]).apply();
    lab.holder(v4(99));
    lab.settle();
    recorder.assert_untouched(ADDRESSES.into_iter().chain(others));
}

#[scenario]
fn the_last_node_takes_over_when_two_vanish_together() {
    let lab = Lab::with_nodes(3);
    let others: Vec<_> = (60..70).map(v4).collect();
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.place(lab.node(2), "other", &others);

    fail_over(&lab, ADDRESSES, &[lab.node(1), lab.node(2)], Node::vanish);

    lab.node(3).eventually_holds(others.iter().chain(&ADDRESSES));
}

#[scenario]
fn a_healed_partition_leaves_the_address_with_the_node_that_took_over() {
    let lab = Lab::with_nodes(3);
    // With the gateway for its witness, the old holder believes that the others have died.
    let split = |node: &Node| lab.partition(&[node], &[lab.node(2), lab.node(3), lab.client()]);
    lose_and_regain(&lab, ADDRESSES, split, |_| lab.heal());

    // This client stays with the old holder, and hears nothing of the takeover until the end.
    let addresses = [v4(51), v6(0x51)];
    lab.place(lab.node(1), "web", addresses);
    lab.client().eventually_reaches(addresses);
    lab.partition(&[lab.node(1), lab.client()], &[lab.node(2), lab.node(3), lab.gateway()]);
    let successors = addresses.map(|address| lab.holder_among(lab.nodes_except(lab.node(1)), address));
    pause(3.0);
    lab.heal();
    assert_stays(&lab, addresses, successors);
}

#[scenario]
fn failover_works_on_a_link_where_the_nodes_have_no_address() {
    let lab = Lab::builder(3).second_link().flags(["--iface=vlan0"]).start();
    let addresses = [ip("203.0.113.50"), ip("2001:db8:1::50")];
    lose_and_regain(&lab, addresses, Node::vanish, Node::reappear);
    assert!(addresses.iter().all(|address| lab.holder(address).address(address).unwrap().interface == "vlan0"));
}

#[scenario]
fn a_longer_failover_time_rides_out_a_short_cut() {
    let lab = Lab::builder(2).flags(["--failover-time=8s"]).start();
    lab.place(lab.node(1), "web", ADDRESSES);
    let recorder = lab.record();

    lab.node(1).detach();
    pause(1.0);
    lab.node(1).attach();
    pause(2.0);

    recorder.assert_nothing_moved();
    fail_over(&lab, ADDRESSES, &[lab.node(1)], Node::vanish);
}

#[scenario]
fn a_node_whose_agent_is_dead_serves_out_its_lifetime_and_hands_over() {
    let lifetime = Duration::from_secs(12);
    let lab = Lab::builder(3).flags(["--address-lifetime=12s"]).start();
    let others = [v4(51), v6(0x51)];
    lab.place(lab.node(1), "killed", ADDRESSES);
    lab.place(lab.node(2), "frozen", others);
    let (recorder, start) = (lab.record(), Instant::now());

    lab.node(2).agent().freeze();
    fail_over(&lab, ADDRESSES, &[lab.node(1)], |node| node.agent().kill());

    lab.eventually_only_on(lab.node(3), ADDRESSES.into_iter().chain(others));
    assert!(recorder.events()[0].at - start > lifetime / 2, "a stale Lease alone must move nothing");
    let recorder = lab.record();
    lab.node(2).agent().thaw();
    lab.node(1).agent().start();
    lab.settle();
    recorder.assert_nothing_moved();
    lab.client().eventually_reaches(ADDRESSES.into_iter().chain(others));
}

#[scenario]
fn a_new_service_does_not_wait_for_an_agent_that_has_just_died() {
    let lab = Lab::with_nodes(3);
    lab.settle();
    let addresses: Vec<_> = (50..62).map(v4).chain((0x50..0x5c).map(v6)).collect();

    lab.node(1).agent().kill();
    lab.service("web").external_ips(&addresses).apply();
    lab.service("partial").external_ips([v4(99)]).annotation("extip.io/preferred-nodes", "n1").apply();

    // Its Lease stays fresh for longer than this.
    within(Duration::from_secs(18), "all are served", || lab.placement().len() == addresses.len() + 1);
    lab.eventually_serves(&addresses);
    lab.client().eventually_reaches(&addresses);
}

#[scenario]
fn after_all_nodes_reboot_the_addresses_of_one_without_an_agent_are_served() {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.nodes().iter().for_each(Node::power_off);

    lab.nodes().iter().for_each(Node::reappear);
    lab.nodes_except(lab.node(1)).iter().for_each(|node| node.agent().start());

    // Its Lease looks fresh to them for longer than this.
    within(Duration::from_secs(18), "all are served", || lab.placement().len() == ADDRESSES.len());
    lab.client().eventually_reaches(ADDRESSES);
}

/// The first node holds the addresses, fails, is replaced, and comes back.
fn lose_and_regain(lab: &Lab, addresses: [IpAddr; 2], fault: impl Fn(&Node), repair: impl Fn(&Node)) {
    let victim = lab.node(1);
    lab.place(victim, "web", addresses);
    let successors = fail_over(lab, addresses, &[victim], fault);
    // Long enough for a node that is cut off to draw its own conclusions.
    pause(3.0);
    repair(victim);
    assert_stays(lab, addresses, successors);
}

/// Under traffic, the victims fail; returns the new holder of each address.
#[track_caller]
pub fn fail_over<'a>(lab: &'a Lab, addresses: [IpAddr; 2], victims: &[&Node], fault: impl Fn(&Node)) -> [&'a Node; 2] {
    let streams = addresses.map(|address| lab.client().traffic(address));
    victims.iter().for_each(|victim| fault(victim));

    let survivors = lab.nodes().iter().filter(|node| !victims.contains(node));
    let successors = addresses.map(|address| lab.holder_among(survivors.clone(), address));
    for ((address, stream), successor) in addresses.iter().zip(streams).zip(successors) {
        assert!(successor.address(address).unwrap().is_usable());
        stream.eventually_flows();
        println!("{address} went to {successor:?}: {:?}", stream.stop());
    }
    successors
}

#[scenario]
fn a_mac_that_changes_and_changes_back_while_the_agent_is_stalled_is_announced() {
    const OTHER: &str = "02:00:00:00:ee:01";
    let lab = Lab::with_nodes(2);
    let holder = lab.node(1);
    lab.place(holder, "web", ADDRESSES);
    pause(3.0);

    // A peer's probes could set off an announcement too, and so hide the fault.
    lab.nodes().iter().for_each(|node| node.agent().freeze());
    holder.ip(&format!("link set eth0 address {OTHER}"));
    lab.client().eventually_reaches(ADDRESSES);
    assert_eq!(ADDRESSES.map(|address| lab.client().neighbour(address).unwrap()), [OTHER; 2]);
    holder.ip(&format!("link set eth0 address {}", holder.mac()));
    lab.nodes().iter().for_each(|node| node.agent().thaw());

    assert_stays(&lab, ADDRESSES, [holder; 2]);
}

/// Each address comes to have this holder alone, the client's cache agrees, and then nothing moves.
#[track_caller]
fn assert_stays(lab: &Lab, addresses: [IpAddr; 2], holders: [&Node; 2]) {
    for (address, holder) in addresses.into_iter().zip(holders) {
        lab.eventually_only_on(holder, [address]);
        let interface = holder.address(address).unwrap().interface;
        let mac = holder.sh(&format!("ip -brief link show {interface}"));
        eventually("the client's cache has the holder's MAC", || {
            lab.client().neighbour(address).is_some_and(|cached| mac.contains(&cached))
        });
    }
    let recorder = lab.record();
    pause(2.0);
    recorder.assert_untouched(addresses);
    lab.client().eventually_reaches(addresses);
}
