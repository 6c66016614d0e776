//! A node hands its addresses over before it reboots, as docs/reboot-nodes.md describes.

use std::fs;
use std::net::IpAddr;
use std::process::Command;

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

#[scenario]
fn kubectl_drain_moves_the_addresses_of_a_node_that_drains_on_cordon() {
    let lab = Lab::builder(3).without_agents().start();
    let [n1, n2, n3] = [1, 2, 3].map(|number| lab.node(number));
    for agent in [n1, n2].map(Node::agent) {
        agent.spawn_command(agent.command(extip_binary()).env("EXTIP_DRAIN_ON_CORDON", "true"));
    }
    lab.start_agents();
    lab.place(n1, "web", ADDRESSES);
    let streams = ADDRESSES.map(|address| lab.client().traffic(address));

    n3.set_cordoned(true);
    run_from_page(&lab, "kubectl drain");
    lab.eventually_only_on(n2, ADDRESSES);
    eventually_explains(&lab, "n1", "Cordoned");

    // n3 does not have the flag, so it keeps addresses while it is cordoned. Being not Ready too changes nothing.
    n2.set_condition("Ready", false);
    n2.set_cordoned(true);
    lab.eventually_only_on(n3, ADDRESSES);
    lab.settle();
    let recorder = lab.record();
    n2.set_condition("Ready", true);
    run_from_page(&lab, "kubectl uncordon");
    lab.settle();
    recorder.assert_nothing_moved();
    streams.into_iter().for_each(Traffic::assert_nothing_lost);

    // Every node is cordoned, and every node has the flag.
    let streams = ADDRESSES.map(|address| lab.client().traffic(address));
    n1.set_cordoned(true);
    lab.settle();
    n3.agent().flags(["--drain-on-cordon"]).restart();
    lab.settle();
    recorder.assert_nothing_moved();
    lab.service("new").external_ips([v4(60)]).apply();
    lab.gateway().eventually_reaches([v4(60)]);
    eventually_explains(&lab, "n3", "although the node is cordoned");
    n1.set_cordoned(false);
    lab.eventually_only_on(n1, ADDRESSES);

    n2.set_cordoned(false);
    run_from_page(&lab, "extip drain");
    lab.eventually_only_on(n2, ADDRESSES);
    lab.settle();
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
}

#[scenario]
fn a_node_that_shuts_down_hands_over_and_a_restarted_agent_moves_nothing() {
    let lab = Lab::builder(2).without_agents().start();
    let [n1, n2] = [1, 2].map(|number| lab.node(number));
    lab.nodes().iter().for_each(start_as_pod);
    lab.place(n1, "web", ADDRESSES);
    let streams = ADDRESSES.map(|address| lab.client().traffic(address));

    let recorder = lab.record();
    set_ready(&lab, n1, "False", "container runtime is down");
    assert!(n1.agent().stop().success());
    start_as_pod(n1);
    set_ready(&lab, n1, "True", "kubelet is posting ready status");
    lab.settle();
    recorder.assert_nothing_moved();

    // The Node says so first.
    set_ready(&lab, n1, "False", "node is shutting down");
    lab.eventually_only_on(n2, ADDRESSES);
    eventually_explains(&lab, "n1", "ShuttingDown");
    set_ready(&lab, n1, "True", "kubelet is posting ready status");

    // The signal comes first, and the only other node is drained.
    n1.annotate("extip.io/drain", "true");
    lab.settle();
    n2.agent().with_process(|agent| run(Command::new("kill").arg(agent.pid().to_string()), ""));
    pause(0.2);
    set_ready(&lab, n2, "False", "[container runtime is down, node is shutting down]");
    assert!(n2.agent().with_process(Process::wait).success());
    assert!(n2.held().is_empty(), "{:?}", n2.held());
    n2.vanish();
    streams.iter().for_each(Traffic::eventually_flows);

    // The last node has no successor, and serves for as long as it can.
    set_ready(&lab, n1, "False", "node is shutting down");
    eventually_explains(&lab, "n1", "although the node is shutting down");
    assert!(n1.agent().stop().success());
    n1.agent().eventually_logs(&["WARN", "shutting down with addresses"]);
    streams.iter().for_each(Traffic::eventually_flows);
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
}

/// kubelet sets this variable in every container.
fn start_as_pod(node: &Node) {
    let agent = node.agent();
    agent.spawn_command(agent.command(extip_binary()).env("KUBERNETES_SERVICE_HOST", "10.96.0.1"));
    agent.wait_until_ready();
}

fn set_ready(lab: &Lab, node: &Node, status: &str, message: &str) {
    let condition = json!({ "type": "Ready", "status": status, "message": message });
    lab.api().patch_status(&node.path(), &json!({ "conditions": [condition] }));
}

#[track_caller]
fn eventually_explains(lab: &Lab, node: &str, reason: &str) {
    eventually(&format!("explain says {reason:?} of {node}"), || {
        let printed = lab.extip(&["explain", "web"]).stdout;
        printed.lines().any(|line| line.trim_start().starts_with(node) && line.contains(reason))
    });
}

/// The first block of the page in this language that has `text`.
fn code_block(language: &str, text: &str) -> String {
    let page = fs::read_to_string(repository().join("docs/reboot-nodes.md")).expect("the page");
    let mut blocks = page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'));
    blocks.find(|block| block.contains(text)).expect(text).to_owned()
}

fn run_from_page(lab: &Lab, text: &str) {
    let script = format!("extip() {{ '{}' \"$@\"; }}\n{}", extip_binary().display(), code_block("sh", text));
    let mut shell = Command::new("bash");
    shell.env("KUBECONFIG", lab.api().admin_kubeconfig()).env("HOME", LAB_DIRECTORY);
    run(shell.args(["-ec", &script]), "");
}
