//! Addresses are held where a real kube-proxy forwards, and nothing that clients cannot use is shown as healthy.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

/// Two nodes with kube-proxy, and a Service whose addresses are on n1 and whose backend is on n2.
fn serving_from_n1(mode: ProxyMode, flags_of_n1: &[&str]) -> (Lab, Worker) {
    let lab = Lab::builder(2).without_agents().start();
    lab.nodes().iter().for_each(|node| node.start_kube_proxy(mode));
    // The API server has no route back to n1's address on the served link. n2 shows that the check needs none.
    lab.node(1).ip(&format!("route add 10.96.0.0/16 via {API_ADDRESS}"));
    lab.node(1).agent().flags(flags_of_n1);
    lab.start_agents();
    let backend = lab.node(2).serve_http(8080);
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.service("web").dual_stack().endpoints([Endpoint::ready(lab.node(2))]);
    eventually_served(&lab, &ADDRESSES);
    (lab, backend)
}

#[track_caller]
fn eventually_served(lab: &Lab, addresses: &[IpAddr]) {
    for address in addresses {
        eventually_some("a page", || lab.client().fetch(address, 80));
    }
}

fn remove_kube_proxy(node: &Node) {
    node.stop_kube_proxy();
    node.sh("for family in ip ip6; do nft add table $family kube-proxy; nft delete table $family kube-proxy; done");
    node.sh("iptables -t nat -F; ip6tables -t nat -F");
}

fn status_of(lab: &Lab, address: IpAddr) -> Value {
    let status: Value = serde_json::from_str(&lab.extip(&["status", "-o", "json"]).stdout).unwrap();
    status["addresses"].as_array().unwrap().iter().find(|row| row["address"] == address.to_string()).unwrap().clone()
}

/// The results of one of the doctor's checks on a node.
fn diagnosis(lab: &Lab, node: &Node, check: &str) -> Vec<Value> {
    let mut doctor = node.command(extip_binary());
    doctor.args(["doctor", "-o", "json", "--node-name", node.name(), "--kubeconfig"]).arg(lab.api().admin_kubeconfig());
    let diagnosis: Value = serde_json::from_str(&try_run(&mut doctor, "").stdout).unwrap();
    let findings = diagnosis["findings"].as_array().unwrap().iter();
    findings.filter(|finding| finding["check"] == check).map(|finding| finding["result"].clone()).collect()
}

fn counted_as(node: &Node, state: &str) -> Option<f64> {
    node.agent().metric(&format!("extip_addresses{{state=\"{state}\"}}"))
}

#[scenario]
fn addresses_leave_a_node_whose_proxy_rules_are_gone_and_are_flagged_when_no_node_forwards() {
    let (lab, _backend) = serving_from_n1(ProxyMode::Newest, &[]);
    let (n1, n2, web) = (lab.node(1), lab.node(2), lab.service("web"));

    remove_kube_proxy(n1);
    let removed = Instant::now();
    lab.eventually_only_on(n2, ADDRESSES);
    println!("moved after {:?}", removed.elapsed());
    eventually_served(&lab, &ADDRESSES);
    eventually_eq("n1's check", Some(0.0), || n1.agent().metric("extip_forwarding"));
    assert_eq!(n2.agent().metric("extip_moves_total{cause=\"NotForwarding\"}"), Some(2.0));
    assert_eq!(diagnosis(&lab, n1, "forwarding"), ["fail"]);
    assert_eq!(diagnosis(&lab, n2, "forwarding"), ["warn"]);

    let recorder = lab.record();
    remove_kube_proxy(n2);
    lab.eventually_warns(&web, "NotForwarding", "is held by n2");
    assert_eq!(status_of(&lab, v4(50))["state"], "NotForwarding");
    let explained = lab.extip(&["explain", "web"]).stdout;
    assert!(explained.contains("check kube-proxy") && !explained.contains("Held"), "{explained}");
    assert_eq!((counted_as(n2, "Held"), counted_as(n2, "NotForwarding")), (Some(0.0), Some(2.0)));
    assert_eq!(n2.agent().lines_with(&["WARN", "does not forward"]).len(), 1);
    recorder.assert_untouched(ADDRESSES);

    n1.start_kube_proxy(ProxyMode::Newest);
    lab.eventually_only_on(n1, ADDRESSES);
    eventually_served(&lab, &ADDRESSES);
    eventually_eq("the state", json!("Held"), || status_of(&lab, v4(50))["state"].take());
}

#[scenario]
fn addresses_leave_a_node_whose_agent_reached_the_api_server_through_the_rules_that_are_gone() {
    let (lab, _backend) = serving_from_n1(ProxyMode::Newest, &["--api-server=https://10.96.0.1"]);

    remove_kube_proxy(lab.node(1));
    let removed = Instant::now();
    lab.eventually_only_on(lab.node(2), ADDRESSES);
    println!("moved after {:?}", removed.elapsed());
    eventually_served(&lab, &ADDRESSES);
    eventually_eq("the doctor's finding", vec![json!("fail")], || diagnosis(&lab, lab.node(1), "forwarding"));
}

#[scenario]
fn neither_a_restart_of_kube_proxy_nor_an_api_outage_moves_an_address() {
    let (lab, _backend) = serving_from_n1(ProxyMode::Iptables, &[]);
    let (n1, recorder) = (lab.node(1), lab.record());
    let stays_served = || {
        throughout(Duration::from_secs(10), "n1 forwards", || n1.agent().metric("extip_forwarding") == Some(1.0));
        eventually_served(&lab, &ADDRESSES);
    };
    let handshake_errors = || {
        let metrics = lab.api().kubectl(&["get", "--raw", "/metrics"], "");
        metrics.lines().find(|line| line.starts_with("apiserver_tls_handshake_errors_total")).unwrap().to_owned()
    };

    eventually_eq("n1's check", Some(1.0), || n1.agent().metric("extip_forwarding"));
    let before = handshake_errors();
    n1.stop_kube_proxy();
    stays_served();
    assert_eq!(handshake_errors(), before);
    n1.start_kube_proxy(ProxyMode::Iptables);

    lab.control_plane().stop();
    stays_served();
    lab.control_plane().start();
    stays_served();
    recorder.assert_untouched(ADDRESSES);

    remove_kube_proxy(n1);
    lab.eventually_only_on(lab.node(2), ADDRESSES);
    eventually_served(&lab, &ADDRESSES);
}

#[scenario]
fn a_node_whose_kube_proxy_has_never_synced_takes_no_address() {
    let addresses: Vec<_> = (50..62).map(v4).collect();
    let lab = Lab::builder(2).without_agents().start();
    let (synced, unsynced) = (lab.node(1), lab.node(2));
    let only_nodes = lab.api().user("only-nodes", &[rule("", &["nodes"], &["get", "list", "watch"])]);
    synced.start_kube_proxy(ProxyMode::Newest);
    unsynced.start_kube_proxy_as(&only_nodes, ProxyMode::Newest);
    let _backend = synced.serve_http(8080);
    synced.agent().start();
    eventually("n1 has its rules", || synced.sh("nft list ruleset; iptables-save").contains("10.96.0.1"));
    lab.settle();
    let recorder = Recorder::start([&**unsynced]);

    unsynced.agent().start();
    lab.service("web").external_ips(&addresses).apply().endpoints([Endpoint::ready(synced)]);

    lab.eventually_only_on(synced, &addresses);
    eventually_served(&lab, &addresses);
    unsynced.agent().eventually_logs(&["WARN", "does not forward"]);
    recorder.assert_untouched(&addresses);
}

#[scenario]
fn two_holders_are_both_shown_and_a_cluster_without_a_proxy_is_no_fault() {
    let lab = Lab::with_nodes(2);
    let (n1, n2, address) = (lab.node(1), lab.node(2), v4(50));
    lab.place(n1, "web", [address]);

    // Each still hears the gateway, so each takes the other for dead.
    lab.partition(&[n1], &[n2]);
    eventually_eq("the state", json!("Duplicate"), || status_of(&lab, address)["state"].take());
    let row = status_of(&lab, address);
    assert_eq!((&row["holders"], &row["duplicates"]), (&json!(["n2"]), &json!(["n1"])));
    assert!(lab.extip(&["status"]).stdout.contains("n2,n1"));
    assert!(!lab.extip(&["explain", "web"]).stdout.contains("Held"));
    assert_eq!(diagnosis(&lab, n1, "duplicates"), ["fail"]);
    lab.eventually_warns(&lab.service("web"), "Duplicate", "is held by n2 and n1");
    for node in [n1, n2] {
        assert_eq!((counted_as(node, "Held"), counted_as(node, "Duplicate")), (Some(0.0), Some(1.0)));
    }

    lab.heal();
    lab.eventually_serves([address]);
    lab.client().eventually_reaches([address]);
    n1.agent().eventually_logs(&["INFO", "no service proxy"]);
    eventually_eq("the state", json!("Held"), || status_of(&lab, address)["state"].take());
    eventually_eq("the doctor's finding", vec![json!("ok")], || diagnosis(&lab, n1, "forwarding"));
    assert_eq!(n1.agent().metric("extip_forwarding"), None);
}
