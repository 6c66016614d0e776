//! Which nodes may hold an address, and the planned moves that follow when that changes.

use std::net::IpAddr;

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[scenario]
fn a_node_that_is_told_to_hands_over_before_it_lets_go() {
    let lab = Lab::with_nodes(3);
    let node = lab.node(1);
    let orders: [&dyn Fn(bool); 3] = [
        &|on| node.annotate("extip.io/drain", on.then_some("true")),
        &|on| node.label(EXCLUDED, on.then_some("")),
        &|on| node.set_condition("NetworkUnavailable", on),
    ];
    for order in orders {
        lab.place(node, "web", ADDRESSES);

        without_loss(&lab, || {
            order(true);
            node.eventually_holds_nothing();
        });

        let recorder = lab.record();
        order(false);
        lab.settle();
        recorder.assert_nothing_moved();
    }
}

#[scenario]
fn a_cordoned_or_unready_node_takes_nothing_new() {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(3), "old", ADDRESSES);
    lab.node(1).set_cordoned(true);
    lab.node(2).set_condition("Ready", false);
    lab.settle();

    lab.service("web").external_ips((60..80).map(v4)).apply();
    lab.eventually_only_on(lab.node(3), (60..80).map(v4));

    lab.node(2).set_condition("Ready", true);
    lab.settle();
    lab.node(3).vanish();
    lab.node(2).eventually_holds((60..80).map(v4).chain(ADDRESSES));
    assert!(lab.node(1).held().is_empty());
}

#[scenario]
fn when_every_node_is_ruled_out_one_serves_anyway_and_warns() {
    let lab = Lab::with_nodes(2);
    lab.place(lab.node(1), "old", [v4(60)]);
    let recorder = lab.record();
    lab.node(2).label(EXCLUDED, "");
    lab.node(1).label(EXCLUDED, "");
    lab.settle();

    lab.service("web").external_ips(ADDRESSES).apply();

    lab.eventually_serves(ADDRESSES);
    lab.client().eventually_reaches(ADDRESSES);
    lab.holder(v4(50)).agent().eventually_logs(&["WARN", "Excluded"]);
    recorder.assert_untouched([v4(60)]);
}

#[scenario]
fn a_selector_limits_the_nodes_and_a_preference_draws_an_address_back() {
    let lab = Lab::with_nodes(3);
    let web = lab.service("web").external_ips(ADDRESSES);
    web.clone().annotation("extip.io/node-selector", "role=edge").apply();
    lab.node(1).agent().eventually_logs(&["198.51.100.50", "NoEligibleNode"]);
    assert!(lab.placement().is_empty());

    lab.node(2).label("role", "edge");
    lab.eventually_only_on(lab.node(2), ADDRESSES);
    without_loss(&lab, || {
        web.clone().annotation("extip.io/preferred-nodes", "n3, n1").apply();
        lab.eventually_only_on(lab.node(3), ADDRESSES);
    });

    lab.settle();
    lab.node(3).power_off();
    lab.eventually_only_on(lab.node(1), ADDRESSES);
    without_loss(&lab, || {
        lab.node(3).reappear();
        lab.node(3).agent().start();
        lab.eventually_only_on(lab.node(3), ADDRESSES);
    });
}

#[scenario]
fn under_policy_local_an_address_follows_its_endpoints() {
    let lab = Lab::with_nodes(3);
    let [n1, n2, n3] = [1, 2, 3].map(|number| lab.node(number));
    let web = lab.service("web").dual_stack().external_ips(ADDRESSES).local();
    web.apply().endpoints([Endpoint::unready(n1)]);
    n1.agent().eventually_logs(&["198.51.100.50", "NoLocalEndpoint"]);
    assert!(lab.placement().is_empty());

    web.endpoints([Endpoint::ready(n1)]);
    lab.eventually_only_on(n1, ADDRESSES);

    without_loss(&lab, || {
        web.endpoints([Endpoint::ready(n2)]);
        lab.eventually_only_on(n2, ADDRESSES);

        let recorder = lab.record();
        web.endpoints([Endpoint::terminating(n2), Endpoint::unready(n3)]);
        lab.settle();
        recorder.assert_nothing_moved();

        web.endpoints([Endpoint::terminating(n2), Endpoint::ready(n3)]);
        lab.eventually_only_on(n3, ADDRESSES);
    });

    web.endpoints([]);
    n3.eventually_holds_nothing();
}

#[scenario]
fn a_shared_address_needs_a_node_that_suits_every_service() {
    let lab = Lab::with_nodes(3);
    let [n1, n2, n3] = [1, 2, 3].map(|number| lab.node(number));
    let web = lab.service("web").external_ips([v4(50)]).local();
    let dns = lab.service("dns").external_ips([v4(50)]).ports([("UDP", 53, 5353)]).local();
    web.endpoints([n1, n2].map(Endpoint::ready));
    dns.endpoints([n2, n3].map(Endpoint::ready));
    web.apply();
    dns.apply();
    lab.eventually_only_on(n2, [v4(50)]);

    dns.endpoints([Endpoint::ready(n3)]);

    n2.eventually_holds_nothing();
    n2.agent().eventually_logs(&["198.51.100.50", "NoLocalEndpoint"]);
    lab.settle();
    assert!(lab.placement().is_empty());
}

#[scenario]
fn only_nodes_on_the_subnet_hold_an_address_whatever_their_interfaces_are_called() {
    let addresses: Vec<_> = (50..70).map(|host| ip(format!("203.0.113.{host}"))).collect();
    let lab = Lab::builder(3).second_link().without_agents().start();
    lab.node(1).ip("address add 203.0.113.11/24 dev vlan0");
    lab.node(2).ip("link set vlan0 down\nlink set vlan0 name enp2s0 up\naddress add 203.0.113.12/24 dev enp2s0");
    // A route would put it on the subnet too.
    lab.node(3).ip("route del 203.0.113.0/24");
    lab.start_agents();
    lab.settle();

    lab.service("web").external_ips(&addresses).apply();

    lab.eventually_serves(&addresses);
    lab.client().eventually_reaches(&addresses);
    let interfaces = |node: &Node| {
        let mut names = Vec::from_iter(node.addresses().into_iter().filter(Address::is_ours).map(|a| a.interface));
        names.dedup();
        names.join(" ")
    };
    assert_eq!(lab.nodes().iter().map(interfaces).collect::<Vec<_>>(), ["vlan0", "enp2s0", ""]);
}

#[scenario]
fn the_placement_flag_overrides_what_the_interface_suggests() {
    let lab = Lab::builder(2).flags(["--placement=every-node"]).start();
    lab.service("web").external_ips(ADDRESSES).apply();
    for node in lab.nodes() {
        node.eventually_holds(ADDRESSES);
        assert_eq!(ADDRESSES.map(|address| node.address(address).unwrap().valid_for), [None; 2]);
    }

    for node in lab.nodes() {
        node.agent().flags(["--placement=one-node"]).restart();
    }

    lab.eventually_serves(ADDRESSES);
    lab.settle();
    lab.client().eventually_reaches(ADDRESSES);
    assert!(ADDRESSES.iter().all(|address| lab.holders(address).len() == 1));
}

#[scenario]
fn the_leases_of_a_removed_node_go_away() {
    let lab = Lab::builder(3).flags(["--address-lifetime=10s"]).start();
    lab.settle();
    let leases_of = |node: &str| {
        let paths = ["node", "state"].map(|kind| format!("{}/extip-{kind}-{node}", lab.leases()));
        paths.iter().filter_map(|path| lab.api().find(path)).count()
    };

    lab.node(2).power_off();
    lab.node(3).power_off();
    lab.node(3).unregister();

    within(std::time::Duration::from_secs(120), "its Leases are gone", || leases_of("n3") == 0);
    assert_eq!([leases_of("n1"), leases_of("n2")], [2, 2], "a node that is merely down keeps its own");
}

/// A planned move binds and announces before it releases, so no packet finds the address missing.
fn without_loss(lab: &Lab, planned_move: impl FnOnce()) {
    let streams = ADDRESSES.map(|address| lab.client().traffic(address));
    planned_move();
    lab.eventually_serves(ADDRESSES);
    pause(0.3);
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
}

#[scenario]
fn passing_troubles_do_not_put_an_address_on_the_wrong_node() {
    let lab = Lab::with_nodes(3);
    let [n1, n2, n3] = [1, 2, 3].map(|number| lab.node(number));

    // The holder's own address is removed and added again.
    lab.place(n1, "web", [v4(50)]);
    let recorder = lab.record();
    n1.ip(&format!("address del {}/24 dev eth0", n1.ipv4()));
    pause(0.5);
    n1.ip(&format!("address add {}/24 dev eth0", n1.ipv4()));
    lab.settle();
    assert!([n2, n3].iter().all(|node| !recorder.history(v4(50)).contains(&format!("+{}", node.name()))));

    // A cordoned node is the first to see that a foreign host has left.
    let freed: Vec<_> = (60..70).map(v4).collect();
    freed.iter().for_each(|address| lab.foreign_host().add_address(address));
    [n2, n3].iter().for_each(|node| node.set_cordoned(true));
    lab.service("freed").external_ips(&freed).apply();
    for node in lab.nodes() {
        node.agent().eventually_logs(&["198.51.100.69", "InUse"]);
    }
    for address in &freed {
        lab.foreign_host().remove_address(address);
        pause(0.4);
    }
    lab.eventually_only_on(n1, &freed);

    // A node joins with an address that was free while it was away.
    lab.place(n1, "returning", [v4(80)]);
    lab.api().apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n4"}}));
    let addresses = json!({"addresses": [{"type": "InternalIP", "address": v4(80)}]});
    lab.api().patch_status("/api/v1/nodes/n4", &addresses);
    eventually("the node's address is given up", || lab.holders(v4(80)).is_empty());
}
