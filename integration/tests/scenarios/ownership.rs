//! extip never takes, alters or removes an address that is not its own.

use extip_lab::*;

#[scenario]
fn another_tools_address_is_untouched_by_a_service_that_names_it() {
    let foreign = [v4(50), v6(0x50)];
    let lab = Lab::builder(1).without_agents().start();
    let node = lab.node(1);
    node.ip("address add 198.51.100.50/32 dev eth0 noprefixroute\naddress add 2001:db8::50/128 dev eth0 nodad");
    let before = foreign.map(|address| node.address(address));
    let recorder = lab.record();

    for placement in ["one-node", "every-node"] {
        node.agent().flags(["--placement", placement, "--resync=500ms"]).start();
        lab.service("web").external_ips(foreign.into_iter().chain([v4(51)])).apply();
        node.eventually_holds([v4(51)]);
        pause(1.0);
        lab.service("web").delete();
        node.eventually_holds_nothing();
        node.agent().stop();
    }

    node.agent().eventually_logs(&["198.51.100.50", "InUse"]);
    recorder.assert_untouched(foreign);
    assert_eq!(foreign.map(|address| node.address(address)), before);
}

#[scenario]
fn removing_ours_takes_no_later_address_of_its_subnet_along() {
    let (ours, foreign) = (ip("198.18.0.1"), ip("198.18.0.2"));
    let lab = Lab::builder(1).flags(["--mask=24"]).start();
    let node = lab.node(1);
    lab.service("web").external_ips([ours]).apply();
    node.eventually_holds([ours]);
    node.ip(&format!("address add {foreign}/24 dev eth0"));
    let recorder = lab.record();

    lab.service("web").delete();

    node.eventually_holds_nothing();
    recorder.assert_untouched([foreign]);
}

#[scenario]
fn the_nodes_own_address_is_first_again_after_dhcp_replaces_it() {
    let lab = Lab::builder(1).without_agents().start();
    let node = lab.node(1);
    let first = || node.addresses().into_iter().find(|found| found.interface == "eth0").map(|found| found.ip);
    for mask in ["--mask=24", "--mask=32"] {
        node.agent().flags([mask, "--iface=eth0"]).start();
        lab.service("web").external_ips([v4(50)]).apply();
        node.eventually_holds([v4(50)]);

        node.remove_address(node.ipv4());
        node.eventually_holds([v4(50)]);
        node.configure_served_link();

        eventually("the node's address is first, and ours is there", || {
            first() == Some(node.ipv4()) && node.holds(v4(50))
        });
        assert_eq!(node.source_for(lab.client().ipv4()), node.ipv4());
        let recorder = lab.record();
        lab.service("web").delete();
        node.eventually_holds_nothing();
        recorder.assert_untouched([node.ipv4()]);
        node.agent().stop();
    }
}

#[scenario]
fn a_forbidden_address_gets_one_line_and_harms_no_other() {
    let allow = ["--allow=192.0.2.0/24,198.51.100.0-198.51.100.255", "--allow=224.0.0.0/3,2001:db8::/64,ff00::/8"];
    let lab = Lab::builder(2).flags(allow).flags(["--resync=500ms"]).without_agents().start();
    let node = lab.node(1);
    // Silent, so that only the rule, and not a probe, can keep their addresses from being bound.
    lab.node(2).vanish();
    lab.gateway().detach();
    node.agent().start();
    let forbidden = [
        (node.ipv4(), "NodeAddress"),
        (lab.node(2).ipv4(), "NodeAddress"),
        (lab.node(2).ipv6(), "NodeAddress"),
        (lab.gateway().ipv4(), "Gateway"),
        (lab.gateway().ipv6(), "Gateway"),
        (ip(API_ADDRESS), "ApiServer"),
        (ip("239.1.1.1"), "Reserved"),
        (ip("ff05::2"), "Reserved"),
        (ip("255.255.255.255"), "Reserved"),
        (v4(255), "Reserved"),
        (ip("198.18.0.1"), "NotAllowed"),
    ];
    let addresses = forbidden.map(|(address, _)| address);
    let (recorder, sniffer) = (lab.record(), lab.sniff());

    lab.service("headless").spec("clusterIP", "None").external_ips([v4(60)]).apply();
    lab.service("alias")
        .spec("type", "ExternalName")
        .spec("externalName", "example.org")
        .external_ips([v4(61)])
        .apply();
    lab.service("web").external_ips(addresses.into_iter().chain([v4(50), v6(0x50)])).apply();

    node.eventually_holds([v4(50), v6(0x50)]);
    pause(2.0);
    for (address, reason) in forbidden.into_iter().chain([(v4(60), "NotProxied"), (v4(61), "NotProxied")]) {
        let mut lines = node.agent().lines_about(address);
        lines.retain(|line| line.contains("default/"));
        assert!(lines.len() == 1 && lines[0].contains(reason), "{address} should be {reason} once: {lines:#?}");
        assert!(sniffer.announcers(address).is_empty(), "{address} was announced");
    }
    lab.service("web").delete();
    node.eventually_holds_nothing();
    recorder.assert_untouched(addresses.into_iter().chain([v4(60), v4(61)]));
}

#[scenario]
fn a_held_address_that_a_node_reports_as_its_own_is_still_served() {
    let [by_kubelet, by_calico, by_flannel] = [v6(0x50), v4(51), v4(52)];
    let lab = Lab::with_nodes(1);
    let node = lab.node(1);
    lab.place(node, "web", [by_kubelet, by_calico, by_flannel]);
    let recorder = lab.record();

    let reported = [node.ipv4(), by_kubelet].map(|address| json!({ "type": "InternalIP", "address": address }));
    lab.api().patch_status(&node.path(), &json!({ "addresses": reported }));
    node.annotate("projectcalico.org/IPv4Address", "198.51.100.51/32");
    node.annotate("flannel.alpha.coreos.com/public-ip", "198.51.100.52");

    node.agent().eventually_logs(&["WARN", "2001:db8::50", "--node-ip"]);
    node.agent().eventually_logs(&["WARN", "198.51.100.51", "IP_AUTODETECTION_METHOD"]);
    node.agent().eventually_logs(&["WARN", "198.51.100.52", "--iface"]);
    node.agent().restart();
    lab.settle();
    recorder.assert_nothing_moved();
}

#[scenario]
fn the_copy_on_kube_ipvs0_is_neither_a_conflict_nor_deleted() {
    let addresses = [v4(50), v6(0x50)];
    let lab = Lab::with_nodes(2);
    for node in lab.nodes() {
        // This is kube-proxy's strictARP. A bridge stands in for its dummy link, which not every kernel has.
        node.sysctl("ipv4/conf/all/arp_ignore", 1);
        node.sysctl("ipv4/conf/all/arp_announce", 2);
        node.ip("link add kube-ipvs0 arp off type bridge");
        node.ip("address add 198.51.100.50/32 dev kube-ipvs0\naddress add 2001:db8::50/128 dev kube-ipvs0 nodad");
    }

    lab.service("web").external_ips(addresses).apply();
    lab.eventually_serves(addresses);
    lab.client().eventually_reaches(addresses);
    lab.service("web").delete();

    for node in lab.nodes() {
        node.eventually_holds_nothing();
        assert_eq!(addresses.map(|address| node.address(address).unwrap().interface), ["kube-ipvs0"; 2]);
    }
}

#[scenario]
fn cleanup_removes_what_is_marked_and_nothing_else_without_an_api_server() {
    let lab = Lab::builder(1).flags(["--mask=24"]).start();
    let node = lab.node(1);
    let ours = [v4(50), v6(0x50), ip("198.18.0.1"), ip("192.0.2.50")];
    lab.service("web").external_ips(ours).apply();
    node.eventually_holds(ours);
    node.agent().stop();
    lab.control_plane().stop();
    node.ip("address add 198.18.0.2/24 dev eth0\naddress add 2001:db8::60/128 dev eth0 nodad");
    let others = ips(node.addresses().iter().filter(|address| !address.is_ours()).map(|address| address.ip));

    run(node.command(extip_binary()).arg("cleanup"), "");

    assert_eq!(ips(node.addresses().iter().map(|address| address.ip)), others);
}
