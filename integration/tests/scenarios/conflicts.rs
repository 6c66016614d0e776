//! Others on the link get in the way: they answer for an address, claim it, or drop our echoes.

use std::net::IpAddr;

use extip_lab::*;

use crate::failover::fail_over;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

#[scenario]
fn an_address_that_something_else_answers_for_is_left_alone_until_it_is_free() {
    let lab = Lab::with_nodes(3);
    lab.settle();
    let rivals: [(&Host, _); 2] = [(lab.foreign_host(), ADDRESSES), (lab.node(2), [v4(51), v6(0x51)])];
    for (rival, addresses) in rivals {
        addresses.iter().for_each(|address| rival.add_address(address));
        let (recorder, sniffer) = (lab.record(), lab.sniff());

        lab.service("web").external_ips(addresses).annotation("extip.io/preferred-nodes", "n1").apply();

        for address in addresses {
            lab.node(1).agent().eventually_logs(&[&address.to_string(), "InUse", &rival.mac()]);
        }
        // Long enough for every node's turn at an address without a holder.
        pause(5.0);
        recorder.assert_untouched(addresses);
        assert!(addresses.iter().all(|address| sniffer.announcers(address).is_empty()));

        addresses.iter().for_each(|address| rival.remove_address(address));
        lab.eventually_serves(addresses);
        lab.client().eventually_reaches(addresses);
    }
}

#[scenario]
fn a_node_that_was_cut_off_does_not_end_up_with_a_foreign_hosts_address() {
    let lab = Lab::with_nodes(2);
    let (node, known, new) = (lab.node(1), ADDRESSES, [v4(51), v6(0x51)]);
    known.iter().chain(&new).for_each(|address| lab.foreign_host().add_address(address));
    lab.service("known").external_ips(known).apply();
    lab.place(lab.node(2), "web", [v4(52)]);
    for address in known {
        node.agent().eventually_logs(&[&address.to_string(), "InUse"]);
    }
    let recorder = lab.record();

    node.detach();
    node.eventually_holds([v4(52)]);
    lab.service("new").external_ips(new).apply();
    eventually("it takes what it finds silent", || new.iter().all(|address| node.holds(address)));
    pause(4.0);
    node.attach();

    eventually("it lets them go", || new.iter().all(|address| lab.holders(address).is_empty()));
    recorder.assert_untouched(known);
}

#[scenario]
fn a_lone_node_that_is_cut_off_does_not_take_a_foreign_hosts_silence_for_its_leaving() {
    let lab = Lab::with_nodes(1);
    let node = lab.node(1);
    ADDRESSES.iter().for_each(|address| lab.foreign_host().add_address(address));
    lab.service("web").external_ips(ADDRESSES).apply();
    for address in ADDRESSES {
        node.agent().eventually_logs(&[&address.to_string(), "InUse"]);
    }
    let recorder = lab.record();

    node.detach();
    pause(6.0);
    node.attach();
    recorder.assert_untouched(ADDRESSES);

    ADDRESSES.iter().for_each(|address| lab.foreign_host().remove_address(address));
    node.eventually_holds(ADDRESSES);
}

#[scenario]
fn an_address_taken_during_an_unnoticed_cut_goes_back_to_the_foreign_host() {
    let lab = Lab::with_nodes(1);
    let (node, address) = (lab.node(1), v4(50));
    node.ip("route del default\nroute del ::/0");
    lab.foreign_host().add_address(address);
    lab.service("web").external_ips([address]).apply();
    node.agent().eventually_logs(&[&address.to_string(), "InUse"]);

    // With no peer and no gateway to miss, it cannot tell this from the foreign host's leaving.
    node.detach();
    node.eventually_holds([address]);
    node.attach();

    node.eventually_holds_nothing();
}

#[scenario]
fn a_foreign_hosts_claim_is_reported_and_defended_within_limits() {
    let lab = Lab::with_nodes(2);
    let (holder, address) = (lab.node(1), v4(50));
    lab.place(holder, "web", [address]);
    lab.client().eventually_reaches([address]);
    pause(8.0);
    let (recorder, sniffer) = (lab.record(), lab.sniff());

    lab.foreign_host().announce(address);

    holder.agent().eventually_logs(&["WARN", "198.51.100.50", &lab.foreign_host().mac()]);
    eventually("the holder announces again", || sniffer.announcers(address).contains(&"n1".to_owned()));
    eventually_eq("the client's cache", Some(holder.mac()), || lab.client().neighbour(address));

    for _ in 0..200 {
        lab.foreign_host().announce(address);
        pause(0.01);
    }
    let defences = sniffer.announcers(address).iter().filter(|name| *name == "n1").count();
    assert!(defences < 100, "{defences} frames answered 201 claims");
    eventually_eq("the client's cache", Some(holder.mac()), || lab.client().neighbour(address));
    assert!(holder.agent().lines_with(&["WARN", "198.51.100.50"]).len() <= 2);
    recorder.assert_nothing_moved();
}

#[scenario]
fn a_router_misled_by_a_brief_false_takeover_is_set_right() {
    let lab = Lab::with_nodes(2);
    let (holder, usurper, router) = (lab.node(1), lab.node(2), lab.gateway());
    lab.place(holder, "web", ADDRESSES);
    router.eventually_reaches(ADDRESSES);

    lab.partition(&[holder], &[usurper]);
    usurper.eventually_holds(ADDRESSES);
    eventually_eq("the router's cache", Some(usurper.mac()), || router.neighbour(v4(50)));
    usurper.power_off();
    lab.heal();
    usurper.reappear();
    usurper.agent().start();

    // The router sends nothing, so only an announcement can change its cache.
    eventually("the router's cache names the one holder", || {
        ADDRESSES.iter().all(|address| match lab.holders(address)[..] {
            [node] => router.neighbour(address) == Some(node.mac()),
            _ => false,
        })
    });
}

#[scenario]
fn with_echo_blocked_from_the_start_there_is_one_holder_and_still_failover() {
    let lab = Lab::builder(3).flags(["--address-lifetime=20s"]).without_agents().start();
    lab.block_echo(&[lab.node(1), lab.node(2), lab.node(3)]);
    lab.start_agents();
    lab.place(lab.node(1), "web", ADDRESSES);

    assert_calms_down(&lab);

    let holder = lab.holder(v4(50));
    lab.place(holder, "web", ADDRESSES);
    fail_over(&lab, ADDRESSES, &[holder], Node::vanish);
}

#[scenario]
fn echo_blocked_later_for_one_pair_and_then_for_all_causes_no_flapping() {
    let lab = Lab::with_nodes(3);
    lab.service("many").external_ips((60..80).map(v4)).apply();
    lab.place(lab.node(1), "web", ADDRESSES);

    lab.block_echo(&[lab.node(1), lab.node(2)]);
    assert_calms_down(&lab);

    lab.block_echo(&[lab.node(1), lab.node(2), lab.node(3)]);
    assert_calms_down(&lab);
}

#[track_caller]
fn assert_calms_down(lab: &Lab) {
    let warnings = || lab.nodes().iter().map(|node| node.agent().lines_with(&["WARN", "echo"]).len());
    let at_first = lab.record();
    eventually("an agent warns of the blocked echo", || warnings().sum::<usize>() > 0);
    pause(3.0);
    lab.settle();
    assert!(ADDRESSES.iter().all(|address| at_first.history(address).len() <= 4), "{:?}", at_first.events());

    let recorder = lab.record();
    pause(6.0);
    recorder.assert_nothing_moved();
    assert!(lab.placement().values().all(|holders| holders.len() == 1), "{:?}", lab.placement());
    lab.client().eventually_reaches(ADDRESSES);
    assert!(warnings().all(|count| count < lab.nodes().len()), "at most one warning for each peer");
}
