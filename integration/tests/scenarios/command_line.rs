//! Starting the agent: its flags and variables, its errors, and what it logs.

use std::process::Command;

use extip_lab::*;

#[scenario]
fn a_bad_flag_exits_2_with_its_name_and_an_example() {
    for (flag, value) in [
        ("--mask", "33"),
        ("--mask6", "129"),
        ("--resync", "soon"),
        ("--allow", "198.51.100.9-198.51.100.1"),
        ("--selector", "a in (b"),
        ("--skip-services", "("),
        ("--log-level", "loud"),
        ("--log-format", "xml"),
        ("--placement", "some-nodes"),
        ("--failover-time", "0"),
        ("--address-lifetime", "1s"),
        ("--announce-rate", "0"),
    ] {
        let agent = try_run(Command::new(extip_binary()).args([flag, value]), "");
        assert_eq!(agent.code, Some(2), "{flag} {value}: {agent:?}");
        assert!(agent.stderr.contains(&format!("for example, {flag} ")), "{flag} {value}: {}", agent.stderr);
    }
}

#[scenario]
fn an_agent_that_cannot_work_exits_with_one_message_that_says_why() {
    let lab = Lab::builder(1).without_agents().start();
    let fails_with = |command: &mut Command, parts: &[&str]| {
        let agent = try_run(command, "");
        let output = agent.stdout + &agent.stderr;
        assert!(agent.code.is_some_and(|code| code != 0), "{output}");
        assert!(output.lines().count() == 1 && parts.iter().all(|part| output.contains(part)), "{output}");
    };
    let agent = lab.node(1).agent();

    fails_with(agent.command(extip_binary()).arg("--iface=enp9s0"), &["enp9s0", "eth0", "mgmt0"]);
    fails_with(agent.command(extip_binary()).arg("--kubeconfig=/no/such/file"), &["/no/such/file"]);
    let without_capability = ["--bounding-set=-net_admin", "--inh-caps=-net_admin"];
    fails_with(agent.command("setpriv").args(without_capability).arg(extip_binary()), &["NET_ADMIN"]);
}

#[scenario]
fn settings_come_from_flags_then_variables_then_the_machine() {
    let lab = Lab::builder(1).without_agents().without_node_objects().start();
    let (node, agent) = (lab.node(1), lab.node(1).agent());
    lab.service("web").external_ips([v4(50)]).apply();
    lab.api().create_namespace("elsewhere");
    let runs_as = |command: &mut Command, namespace: &str, name: &str, prefix| {
        agent.spawn_command(command);
        let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/extip-node-{name}");
        eventually_some(&lease, || lab.api().find(&lease));
        eventually_eq("the mask", Some(prefix), || node.address(v4(50)).map(|address| address.prefix));
        agent.stop();
        for lease in [lease.clone(), lease.replace("-node-", "-state-")] {
            lab.api().request("DELETE", &lease, &Value::Null);
        }
    };

    let mut variables = agent.command(extip_binary());
    variables.env("EXTIP_MASK", "24").env("POD_NAMESPACE", "elsewhere");
    runs_as(&mut variables, "elsewhere", "n1", 24);

    variables.env("KUBECONFIG", "/no/such/file").arg("--kubeconfig").arg(lab.api().agent_kubeconfig());
    runs_as(variables.args(["--mask=25", "--node-name=named", "--namespace=default"]), "default", "named", 25);

    std::fs::create_dir(lab.path(".kube")).unwrap();
    std::fs::copy(lab.api().agent_kubeconfig(), lab.path(".kube/config")).unwrap();
    let mut bare = node.command("unshare");
    bare.args(["--uts", "sh", "-c", "hostname machine && exec \"$0\""]).arg(extip_binary());
    runs_as(bare.env("HOME", LAB_DIRECTORY), AGENT_NAMESPACE, "machine", 32);
}

#[scenario]
fn a_namespace_that_cannot_be_used_is_named_with_its_fix() {
    let lab = Lab::builder(1).flags(["--namespace=missing"]).without_agents().start();
    lab.service("web").external_ips([v4(50)]).apply();

    lab.node(1).agent().spawn();
    lab.node(1).agent().eventually_logs(&["missing", "--namespace"]);

    lab.api().create_namespace("missing");
    lab.node(1).eventually_holds([v4(50)]);
}

#[scenario]
fn a_dry_run_says_what_it_would_do_and_changes_nothing() {
    let lab = Lab::with_nodes(1);
    let node = lab.node(1);
    lab.place(node, "old", [v4(50)]);
    node.agent().stop();
    lab.service("old").delete();
    lab.service("new").external_ips([v4(51), v6(0x51)]).apply();
    let world = || {
        let objects =
            [lab.leases(), "/api/v1/services".into(), "/api/v1/events".into()].map(|path| lab.api().list(&path));
        (objects, node.held(), node.sh("nft list ruleset; cat /proc/sys/net/ipv4/conf/*/promote_secondaries"))
    };
    let (before, earlier_lines, sniffer) = (world(), node.agent().lines_about(v4(50)).len(), lab.sniff());

    node.agent().flags(["--dry-run"]).spawn();

    node.agent().eventually_logs(&["would", "198.51.100.51"]);
    node.agent().eventually_logs(&["would", "2001:db8::51"]);
    eventually("it says that it would remove one", || node.agent().lines_about(v4(50)).len() > earlier_lines);
    pause(2.0);
    assert_eq!(world(), before);
    assert!(sniffer.frames().iter().all(|frame| frame.announces().is_none()));
}

#[scenario]
fn the_log_has_one_line_for_a_change_and_none_for_churn() {
    let lab = Lab::builder(1).flags(["--log-format=json", "--resync=500ms"]).start();
    let (node, agent) = (lab.node(1), lab.node(1).agent());
    let web = lab.service("web").external_ips([v4(50)]).local();
    web.endpoints([Endpoint::ready(node)]);
    web.apply();
    node.eventually_holds([v4(50)]);
    lab.settle();
    assert_eq!(agent.lines_about(v4(50)).len(), 1, "{}", agent.log());
    let (log, events) = (agent.log(), lab.api().list("/api/v1/namespaces/default/events"));

    for round in 0..15 {
        let [mut slice, _] = web.slices([Endpoint::ready(node)]);
        slice["endpoints"][0]["addresses"] = json!([format!("10.244.0.{}", round + 1)]);
        lab.api().apply(&slice);
        pause(0.2);
    }

    assert_eq!(agent.log(), log);
    assert_eq!(lab.api().list("/api/v1/namespaces/default/events"), events);
    web.delete();
    node.eventually_holds_nothing();
    eventually_eq("lines about the address", 2, || agent.lines_about(v4(50)).len());
    for line in agent.log().lines() {
        assert!(line.parse::<Value>().is_ok_and(|entry| entry.is_object()), "not JSON: {line}");
    }
}
