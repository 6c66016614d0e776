//! Set-ups in which clients go unserved, and what Events, `explain` and `doctor` say of them.

use extip_lab::*;

use super::*;
use crate::events::events;

fn doctor(node: &Node) -> String {
    try_run(node.agent().command(extip_binary()).arg("doctor"), "").stdout
}

fn warning(lab: &Lab, service: &str) -> Value {
    json(lab, &["explain", service])["addresses"][0]["warning"].clone()
}

#[scenario]
fn an_address_on_no_nodes_subnet_is_served_with_a_warning() {
    let lab = Lab::builder(2).without_agents().start();
    lab.define_pools();
    lab.start_agents();
    let (routed, named) = (ip("198.18.0.1"), ip("198.18.0.2"));
    lab.pool("named", json!({ "addresses": [named], "interfaces": ["eth0"] }));
    lab.pool("suffix", json!({ "addresses": ["::100-::1ff"] }));
    let pooled = lab.service("pooled").load_balancer();
    pooled.apply().eventually_gets([named]);
    lab.pool("routed", json!({ "addresses": ["198.18.1.2"], "gateways": ["198.18.1.1/24"] }));
    lab.gateway().ip("address add 198.18.1.1/24 dev eth0");
    lab.service("by-gateway").load_balancer().apply().eventually_gets(["198.18.1.2"]);
    lab.holder("198.18.1.2");
    let [far, near, six] = [("far", routed), ("near", v4(50)), ("six", v6(0x50))]
        .map(|(name, address)| lab.service(name).external_ips([address]));
    [&far, &near, &six].into_iter().for_each(|service| _ = service.apply());
    lab.client().eventually_reaches([routed, named, v4(50), v6(0x50)]);

    lab.eventually_warns(&far, "NoSubnet", "ip route add");
    let explained = text(&lab, &["explain", "far"]);
    assert_line(&explained, &["Warning", "no node's subnet or route"]);
    assert_line(&explained, &["Fix", "ip route add", "interfaces"]);
    assert_line(&doctor(lab.node(1)), &["WARN", "no-subnet", "198.18.0.1 is on no"]);
    for quiet in ["pooled", "by-gateway", "near", "six"] {
        assert_eq!(warning(&lab, quiet), Value::Null);
        assert!(!events(&lab, quiet).contains_key("NoSubnet"), "{quiet}");
    }
    let ready = &lab.api().get(&format!("{POOLS}/suffix"))["status"]["conditions"][0];
    assert!(ready["status"] == "False" && ready["message"].as_str().unwrap().contains("no network prefix"), "{ready}");

    lab.pool("named", json!({ "addresses": [named] }));
    for node in lab.nodes() {
        node.ip(&format!(
            "address del {}/64 dev eth0\naddress add 2001:db8:2::1{}/64 dev eth0 nodad",
            node.ipv6(),
            node.number()
        ));
    }
    lab.eventually_warns(&pooled, "NoSubnet", "198.18.0.2");
    lab.eventually_warns(&six, "NoSubnet", "IPv6 prefix, which may have changed");
    lab.client().eventually_reaches([routed, named]);
    lab.holder(v6(0x50));

    lab.node(1).ip("address add 198.18.0.11/24 dev eth0");
    eventually_eq("one node on the subnet ends the warning", Value::Null, || warning(&lab, "far"));

    for node in lab.nodes() {
        node.agent().flags(["--placement", "every-node"]).restart();
    }
    eventually("every node holds it, with no warning", || {
        let story = &json(&lab, &["explain", "six"])["addresses"][0];
        story["holders"] == json!(["n1", "n2"]) && story["warning"].is_null()
    });
}

#[scenario]
fn ipvs_without_strict_arp_is_named() {
    let lab = Lab::with_nodes(2);
    // A tap without ARP stands in for the dummy link, which not every kernel has.
    for node in lab.nodes() {
        node.ip(&format!(
            "tuntap add kube-ipvs0 mode tap\nlink set kube-ipvs0 arp off\naddress add {} dev kube-ipvs0",
            v4(50)
        ));
    }
    lab.foreign_host().add_address(v4(51));
    let [web, taken] =
        [("web", v4(50)), ("taken", v4(51))].map(|(name, address)| lab.service(name).external_ips([address]));
    web.apply();
    taken.apply();

    lab.eventually_warns(&web, "InUse", "strictARP");
    eventually_prints(&lab, &["explain", "web"], &["Fix", "is the node n", "strictARP"]);
    let foreign = eventually_prints(&lab, &["explain", "taken"], &[&lab.foreign_host().mac()]);
    assert!(!foreign.contains("strictARP"), "{foreign}");
    assert_line(&doctor(lab.node(1)), &["FAIL", "ipvs", "strictARP"]);

    lab.nodes().iter().for_each(|node| node.sysctl("ipv4/conf/all/arp_ignore", 1));
    lab.holder(v4(50));
    lab.client().eventually_reaches([v4(50)]);

    let n1 = lab.node(1);
    n1.ip("link del kube-ipvs0\ntuntap add kube-dummy-if mode tap\nlink set kube-dummy-if arp off");
    assert_line(&doctor(n1), &["ok", "ipvs", "only for what the node holds"]);
    n1.sysctl("ipv4/conf/all/arp_ignore", 0);
    assert_line(&doctor(n1), &["FAIL", "ipvs", "kube-router"]);
}
