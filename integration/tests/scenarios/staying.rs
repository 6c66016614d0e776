//! Things that look like a failure and are none. Addresses stay on a node that can serve them.

use std::net::IpAddr;

use extip_lab::*;

use crate::failover::fail_over;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];
const OTHERS: [IpAddr; 2] = [v4(51), v6(0x51)];

#[scenario]
fn addresses_end_where_they_were_after_the_switch_pauses() {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.place(lab.node(2), "other", OTHERS);

    for seconds in [3.5, 8.0] {
        lab.drop_frames(&["n1", "n2", "n3"].map(|node| format!("iifname {node}-eth0")));
        lab.drop_frames(&["n1", "n2", "n3"].map(|node| format!("oifname {node}-eth0")));
        pause(seconds);
        lab.heal();
        lab.settle();

        lab.eventually_only_on(lab.node(1), ADDRESSES);
        lab.eventually_only_on(lab.node(2), OTHERS);
        lab.client().eventually_reaches(ADDRESSES.into_iter().chain(OTHERS));
    }
}

#[scenario]
fn a_link_that_is_reconfigured_keeps_its_addresses() {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(1), "web", ADDRESSES);
    let recorder = lab.record();

    lab.node(1).ip("address flush dev eth0 scope global");
    pause(1.5);
    lab.node(1).configure_served_link();
    lab.settle();

    lab.eventually_only_on(lab.node(1), ADDRESSES);
    lab.client().eventually_reaches(ADDRESSES);
    assert_eq!(recorder.events().iter().find(|event| event.host != "n1").map(|event| &event.host), None);
}

#[scenario]
fn a_node_that_hears_and_cannot_send_settles_with_one_warning() {
    let lab = Lab::with_nodes(3);
    let addresses: Vec<_> = (60..80).map(v4).chain(ADDRESSES).collect();
    lab.service("web").external_ips(&addresses).apply();
    lab.eventually_serves(&addresses);
    lab.settle();

    lab.drop_frames(&["iifname n1-eth0".to_owned()]);
    lab.node(1).eventually_holds_nothing();
    lab.settle();

    let recorder = lab.record();
    pause(12.0);
    recorder.assert_nothing_moved();
    lab.client().eventually_reaches(&addresses);
    let warnings = lab.node(1).agent().lines_with(&["WARN", "eth0"]);
    assert_eq!(warnings.len(), 1, "{warnings:#?}");
}

#[scenario]
fn a_peer_is_known_when_it_replies_from_another_mac() {
    let lab = Lab::with_nodes(2);
    lab.place(lab.node(1), "web", ADDRESSES);
    let recorder = lab.record();

    // A bond in balance-tlb mode sends IP packets from whichever port is least busy.
    lab.node(1).sh("nft 'add table netdev bond
        add chain netdev bond port { type filter hook egress device eth0 priority 0; }
        add rule netdev bond port icmp type echo-reply ether saddr set 02:00:00:00:ee:01
        add rule netdev bond port icmpv6 type echo-reply ether saddr set 02:00:00:00:ee:01'");
    pause(4.0);

    recorder.assert_nothing_moved();
    assert_eq!(lab.node(2).agent().lines_with(&["WARN", "n1"]), [""; 0]);
    fail_over(&lab, ADDRESSES, &[lab.node(1)], Node::vanish);
}

#[scenario]
fn a_peer_is_known_when_its_mac_and_address_change_in_an_api_outage() {
    let lab = Lab::with_nodes(2);
    let (holder, standby) = (lab.node(1), lab.node(2));
    lab.place(holder, "web", ADDRESSES);
    lab.control_plane().stop();

    let new_address = format!("address add {}/24 dev eth0\naddress del {}/24 dev eth0", v4(40), holder.ipv4());
    holder.sysctl("ipv4/conf/eth0/promote_secondaries", 1);
    let recorder = lab.record();
    for change in [&new_address, "link set eth0 address 02:00:00:00:ee:02"] {
        holder.ip(change);
        pause(6.0);

        // The holder itself adds ours again, so that the node's new address is the first.
        assert!(recorder.events().iter().all(|event| event.host == holder.name()), "{:?}", recorder.events());
        assert_eq!(standby.agent().lines_with(&["WARN", "n1", "answer"]), [""; 0]);
        lab.client().eventually_reaches(ADDRESSES);
    }
    fail_over(&lab, ADDRESSES, &[holder], Node::vanish);
}

#[scenario]
fn nothing_moves_when_agents_restart_behind_a_limit_on_echoes() {
    let lab = Lab::with_nodes(3);
    let addresses: Vec<_> = (60..72).map(v4).chain(ADDRESSES).collect();
    lab.service("web").external_ips(&addresses).apply();
    lab.eventually_serves(&addresses);
    lab.settle();
    let recorder = lab.record();

    for node in lab.nodes() {
        node.sh("nft 'add table inet firewall
            add limit inet firewall echo { rate over 5/second; }
            add chain inet firewall input { type filter hook input priority 0; }
            add rule inet firewall input icmp type echo-request limit name echo drop
            add rule inet firewall input icmpv6 type echo-request limit name echo drop'");
    }
    for node in lab.nodes() {
        pause(4.0);
        node.agent().stop();
        pause(4.0);
        node.agent().start();
    }

    recorder.assert_nothing_moved();
    lab.nodes().iter().for_each(|node| _ = node.sh("nft delete table inet firewall"));
    lab.client().eventually_reaches(&addresses);
}

#[scenario]
fn an_address_always_has_a_holder_while_its_preferred_node_returns() {
    let lab = Lab::with_nodes(3);
    let addresses: Vec<_> = (60..90).map(v4).chain(ADDRESSES).collect();
    lab.service("web").external_ips(&addresses).annotation("extip.io/preferred-nodes", "n1").apply();
    lab.eventually_only_on(lab.node(1), &addresses);
    let recorder = lab.record();

    for seconds in [0.7, 1.2, 1.7, 2.5, 3.5, 1.0] {
        lab.node(1).detach();
        addresses.iter().for_each(|address| _ = lab.holder_among(lab.nodes_except(lab.node(1)), address));
        pause(seconds);
        lab.node(1).attach();
        lab.eventually_only_on(lab.node(1), &addresses);
        lab.settle();
    }

    lab.client().eventually_reaches(&addresses);
    for address in addresses {
        let history = recorder.history(address);
        let mut holders = history.iter().scan(1, |holders, event| {
            *holders += if event.starts_with('+') { 1 } else { -1 };
            Some(*holders)
        });
        assert!(holders.all(|holders| holders > 0), "{address}: {history:?}");
    }
}

#[scenario]
fn a_peer_is_judged_by_the_duration_of_its_own_lease() {
    let lab = Lab::builder(2).without_agents().start();
    lab.nodes().iter().for_each(|node| node.ip("link set eth0 arp off"));
    lab.node(1).agent().flags(["--placement=one-node"]).start();
    let addresses: Vec<_> = (60..70).map(v4).collect();
    lab.service("web").external_ips(&addresses).apply();
    lab.eventually_only_on(lab.node(1), &addresses);
    lab.settle();
    let recorder = lab.record();

    // The first node renews every 10 s, so one of these starts leaves the second a long wait for a renewal.
    for _ in 0..3 {
        lab.node(2).agent().flags(["--placement=one-node", "--address-lifetime=10s"]).start();
        pause(6.0);
        lab.node(2).agent().stop();
    }

    recorder.assert_nothing_moved();
}
