//! Which link an address goes on, on nodes that have bridges, VLANs, dummy links and pods.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::*;

#[scenario]
fn a_bridge_serves_for_the_port_that_a_flag_or_a_pool_names() {
    let lab = Lab::builder(2).without_agents().start();
    lab.define_pools();
    for node in lab.nodes() {
        node.ip(&format!(
            "link add br0 address {} up type bridge\naddress flush dev eth0\nlink set eth0 master br0\n\
             address add {}/24 dev br0\naddress add {}/64 dev br0 nodad\nroute add default via {}",
            node.mac(),
            node.ipv4(),
            node.ipv6(),
            v4(1)
        ));
    }
    lab.node(1).agent().flags(["--iface=enp1s0,eth0"]);
    lab.start_agents();
    let (clients, ours) = (lab.client().ipv4(), [v4(50), v6(0x50), v4(60)]);

    lab.pool("lan", json!({ "addresses": [v4(60)], "interfaces": ["eth0"] }));
    lab.service("pooled").load_balancer().apply();
    lab.service("web").external_ips([v4(50), v6(0x50), clients]).apply();

    lab.eventually_serves(ours);
    lab.client().eventually_reaches(ours);
    eventually("the client's address is InUse", || lab.extip(&["explain", "198.51.100.2"]).stdout.contains("InUse"));
    assert_eq!(lab.holders(clients), Vec::<&Node>::new());
    assert_eq!(ours.map(|address| interface(lab.holder(address), address)), ["br0"; 3]);
    assert_eq!(lab.node(1).agent().lines_with(&["--iface names eth0", "serving on br0"]).len(), 1);
    assert_eq!(lab.node(2).agent().lines_with(&["a pool names eth0", "serving on br0"]).len(), 1);
    lab.holder(v4(60)).vanish();
    lab.client().forget_neighbours();
    lab.client().eventually_reaches(ours);
}

#[scenario]
fn an_address_goes_on_the_link_that_has_a_route_to_its_subnet() {
    let addresses = [ip("203.0.113.50"), ip("2001:db8:1::50")];
    let lab = Lab::builder(3).second_link().without_agents().start();
    // The same subnet as a plain route, as one in another table, and through a next hop object.
    lab.node(2).ip("route del 203.0.113.0/24\nroute add 203.0.113.0/24 dev vlan0 table 7");
    lab.node(2).ip("rule add to 203.0.113.0/24 lookup 7");
    lab.node(3).sysctl("ipv4/nexthop_compat_mode", 0);
    lab.node(3).ip("route del 203.0.113.0/24\nnexthop add id 7 dev vlan0\nroute add 203.0.113.0/24 nhid 7");
    lab.nodes().iter().for_each(|node| node.sysctl("ipv4/conf/all/arp_ignore", 1));
    lab.start_agents();
    let is_served_by = |node: &Node| {
        lab.place(node, "web", addresses);
        assert_eq!(addresses.map(|address| interface(node, address)), ["vlan0"; 2]);
        lab.client().forget_neighbours();
        lab.client().eventually_reaches(addresses);
    };
    [3, 2, 1].into_iter().for_each(|number| is_served_by(lab.node(number)));

    // The kernel drops the link's routes with its last IPv4 address, whoever removes that.
    lab.node(1).remove_address(addresses[0]);
    eventually("the route is back", || lab.node(1).sh("ip route show 203.0.113.0/24").contains("vlan0"));
    is_served_by(lab.node(1));

    lab.node(1).vanish();
    for address in addresses {
        let holder = lab.holder_among(lab.nodes_except(lab.node(1)), address);
        holder.agent().eventually_logs(&["n1 has stopped answering on vlan0"]);
    }
    lab.client().eventually_reaches(addresses);
}

#[scenario]
fn nothing_is_bound_elsewhere_while_the_named_interface_is_gone() {
    let address = ip("203.0.113.50");
    let lab = Lab::builder(1).second_link().flags(["--iface=vlan0"]).start();
    lab.service("web").external_ips([address]).apply();
    lab.client().eventually_reaches([address]);

    lab.node(1).ip("link del vlan0");

    lab.node(1).agent().eventually_logs(&["WARN", "203.0.113.50", "NoEligibleNode"]);
    lab.node(1).eventually_holds_nothing();
    throughout(Duration::from_secs(3), "it is not bound on another link", || lab.node(1).held().is_empty());
}

#[scenario]
fn pods_that_come_and_go_leave_the_report_alone() {
    let lab = Lab::with_nodes(2);
    let node = lab.node(1);
    lab.place(node, "web", [v4(50)]);
    let version = || lab.api().get(&format!("{}/extip-state-n1", lab.leases()))["metadata"]["resourceVersion"].clone();
    let before = version();

    // As the ptp plugin does it: the gateway's address and a route to the pod, on each veth.
    let pod = |n| {
        format!(
            "link add pod{n} up type veth peer name inner{n}\nlink set inner{n} up\n\
             address add 10.244.0.1/32 dev pod{n}\naddress add fd00:244::1/128 dev pod{n} nodad\n\
             route add 10.244.0.{n}/32 dev pod{n}\nroute add fd00:244::{n}/128 dev pod{n}\n"
        )
    };
    node.ip(&(2..202).map(pod).collect::<String>());
    lab.settle();
    node.ip(&(2..12).map(|n| format!("link del pod{n}\n")).collect::<String>());
    lab.settle();

    assert_eq!(version(), before);
    assert!(!lab.extip(&["drain", "n1"]).stdout.contains("held no address"));
    lab.eventually_only_on(lab.node(2), [v4(50)]);
    lab.client().eventually_reaches([v4(50)]);
}

#[scenario]
fn a_service_proxys_copy_on_any_dummy_link_is_no_obstacle_but_an_address_in_use_there_is() {
    let (early, late, anycast) = ([v4(50), v6(0x50)], [v4(51), v6(0x51)], [v4(52), v6(0x52)]);
    let lab = Lab::with_nodes(2);
    let copy = |node: &Node, [v4, v6]: [IpAddr; 2]| {
        node.ip(&format!("address add {v4} dev proxy0 scope link\naddress add {v6} dev proxy0 nodad"));
    };
    for node in lab.nodes() {
        node.sysctl("ipv4/conf/all/arp_ignore", 1);
        // A bridge stands in for a dummy link, which not every kernel has.
        node.ip("link add proxy0 up arp off type bridge\nlink add anycast0 arp off type bridge");
        anycast.iter().for_each(|address| node.ip(&format!("address add {address} dev anycast0")));
        node.ip("link set anycast0 up");
        copy(node, early);
    }
    let all = [early, late].concat();
    lab.service("other").external_ips(anycast).apply();
    lab.place(lab.node(1), "web", &all);
    lab.nodes().iter().for_each(|node| copy(node, late));
    lab.settle();
    lab.eventually_only_on(lab.node(1), &all);

    lab.node(1).vanish();

    lab.node(2).eventually_holds(&all);
    lab.client().forget_neighbours();
    lab.client().eventually_reaches(&all);
    anycast.iter().for_each(|address| _ = lab.node(2).agent().eventually_logs(&[&address.to_string(), "InUse"]));
}

fn interface(node: &Node, address: IpAddr) -> String {
    node.addresses().into_iter().find(|found| found.ip == address && found.is_ours()).expect("it is bound").interface
}
