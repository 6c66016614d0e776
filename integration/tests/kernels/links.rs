//! The links that real nodes have: VLANs, bonds and bridges, and slow ones.

use std::net::IpAddr;
use std::process::Command;

use extip_lab::*;

use crate::serving::*;

#[scenario]
fn vlans_are_served_with_and_without_a_node_address() {
    two_nodes().run_on_stock_kernel(|lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        for (host, suffix) in [(lab.client(), 2), (n1, 11), (n2, 12)] {
            host.ip(&format!(
                "link add eth0.20 link eth0 up type vlan id 20
                 link add eth0.30 link eth0 up type vlan id 30
                 address add 203.0.113.{suffix}/24 dev eth0.20
                 address add 2001:db8:20::{suffix}/64 dev eth0.20 nodad"
            ));
        }
        lab.client().ip("address add 198.19.30.2/24 dev eth0.30\naddress add 2001:db8:30::2/64 dev eth0.30 nodad");
        for node in lab.nodes() {
            node.ip("route add 198.19.30.0/24 dev eth0.30\nroute add 2001:db8:30::/64 dev eth0.30");
        }
        start_agents(lab);
        let links: [(&str, &[IpAddr]); 2] = [
            ("eth0.20", &["203.0.113.50", "2001:db8:20::50"].map(ip)),
            ("eth0.30", &["198.19.30.50", "2001:db8:30::50"].map(ip)),
        ];

        lab.place(n1, "web", links.iter().flat_map(|(_, addresses)| *addresses));

        links.iter().for_each(|(link, addresses)| assert_serves(lab, n1, link, addresses));
        assert_fails_over(lab, n2, &links, || n1.vanish());
    });
}

#[scenario]
fn an_active_backup_bond_is_served_even_when_one_of_its_ports_is_named() {
    two_nodes().run_on_stock_kernel(|lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        for node in lab.nodes() {
            let name = node.name();
            on_switch(&format!("ip link add {name}-eth1 up master served type veth peer name eth1 netns {name}"));
            enslave_eth0(node, "bond0", "bond mode active-backup miimon 100");
            node.ip("link set eth1 master bond0");
        }
        start_agents(lab);
        lab.place(n1, "web", BOTH);
        assert_serves(lab, n1, "bond0", &BOTH);

        println!("the active port fails");
        let recorder = lab.record();
        n1.lose_carrier();
        eventually("the other port is active", || n1.sh("ip -details link show bond0").contains("active_slave eth1"));
        pause(6.0);
        assert_serves(lab, n1, "bond0", &BOTH);
        recorder.assert_nothing_moved();

        println!("both ports fail");
        assert_fails_over(lab, n2, &[("bond0", &BOTH)], || drop(on_switch("ip link set n1-eth1 down")));
        n1.regain_carrier();
        on_switch("ip link set n1-eth1 up");
        lab.service("web").delete();
        lab.nodes().iter().for_each(Node::eventually_holds_nothing);

        println!("--iface names a port");
        for node in lab.nodes() {
            node.agent().flags([FAILOVER_TIME, "--iface=eth0"]).stop();
        }
        let before = [n1, n2].map(|node| node.agent().lines_with(&["eth0", "bond0"]).len());
        start_agents(lab);
        let foreign = offer_foreign_addresses(lab);
        lab.place(n2, "web", BOTH);
        assert_serves(lab, n2, "bond0", &BOTH);
        assert_fails_over(lab, n1, &[("bond0", &BOTH)], || {
            on_switch("ip link set n2-eth1 nomaster");
            n2.vanish();
        });
        recorder.assert_untouched(foreign);
        for (node, before) in [n1, n2].into_iter().zip(before) {
            let lines = node.agent().lines_with(&["eth0", "bond0"]).split_off(before);
            assert_eq!(lines.len(), 1, "{node:?} should say once that it serves on the bond: {lines:#?}");
        }
    });
}

#[scenario]
fn bridges_that_snoop_on_multicast_are_served_even_over_a_slow_link() {
    const SNOOPING: &str = "bridge mcast_snooping 1 mcast_query_response_interval 100";
    two_nodes().run_on_stock_kernel(|lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        on_switch(&format!("ip link set served type {SNOOPING}"));
        lab.nodes().iter().for_each(|node| enslave_eth0(node, "br0", SNOOPING));
        // A bridge floods all multicast until it hears a querier.
        enslave_eth0(lab.gateway(), "br0", &format!("{SNOOPING} mcast_querier 1 mcast_startup_query_interval 200"));
        lab.gateway().ip("link set br0 type bridge mcast_query_interval 500");
        let groups = || on_switch("bridge -details mdb show dev served");
        eventually("the switch hears the querier", || groups().contains("router ports on served: gateway-eth0"));
        start_agents(lab);
        let recorder = lab.record();
        let foreign = offer_foreign_addresses(lab);

        lab.place(n1, "web", BOTH);
        assert_serves(lab, n1, "br0", &BOTH);
        eventually("the switch has learnt the group", || groups().contains("port n1-eth0 grp ff02::1:ff00:50"));
        assert_fails_over(lab, n2, &[("br0", &BOTH)], || n1.vanish());
        n1.reappear();
        lab.eventually_serves(BOTH);
        lab.service("web").delete();
        lab.nodes().iter().for_each(Node::eventually_holds_nothing);

        println!("every frame to a node is late");
        for node in lab.nodes() {
            on_switch(&format!("tc qdisc add dev {}-eth0 root netem delay 100ms 30ms", node.name()));
        }
        lab.place(n2, "web", BOTH);
        let steady = lab.record();
        pause(10.0);
        assert_serves(lab, n2, "br0", &BOTH);
        steady.assert_nothing_moved();
        assert_fails_over(lab, n1, &[("br0", &BOTH)], || n2.vanish());
        recorder.assert_untouched(foreign);
    });
}

/// Makes `eth0` a port of a new link, which takes over the host's addresses and routes.
fn enslave_eth0(host: &Host, master: &str, kind: &str) {
    host.ip(&format!(
        "address flush dev eth0
         link set eth0 down
         link add {master} address {} type {kind}
         link set eth0 master {master}
         link set eth0 up
         link set {master} up
         address add {}/24 dev {master}
         address add {}/64 dev {master} nodad",
        host.mac(),
        host.ipv4(),
        host.ipv6(),
    ));
    if host.ipv4() != v4(1) {
        host.ip(&format!("route add default via {}\nroute add default via {}", v4(1), v6(1)));
    }
}

/// Makes a Service whose addresses another machine has, and waits until the agents have noticed that.
fn offer_foreign_addresses(lab: &Lab) -> [IpAddr; 2] {
    let foreign = [v4(60), v6(0x60)];
    foreign.iter().for_each(|address| lab.foreign_host().add_address(address));
    lab.client().eventually_reaches(foreign);
    lab.service("foreign").external_ips(foreign).apply();
    for address in foreign {
        eventually(&format!("an agent finds {address} in use"), || {
            assert!(lab.holders(address).is_empty(), "another machine's {address} was bound");
            let mut lines = lab.nodes().iter().flat_map(|node| node.agent().lines_about(address));
            lines.any(|line| line.contains(&lab.foreign_host().mac()))
        });
    }
    foreign
}

#[track_caller]
fn on_switch(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]), "")
}
