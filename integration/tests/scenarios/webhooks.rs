//! What receivers of webhooks are told, and what happens when they do not listen.

use std::net::TcpListener;

use extip_lab::*;

use crate::events::events;

fn start_agents(lab: &Lab, flags: &[&str]) {
    for node in lab.nodes() {
        node.agent().flags(flags);
    }
    lab.start_agents();
}

fn tcp(port: u16) -> Value {
    json!({"protocol": "TCP", "port": port})
}

#[scenario]
fn each_change_of_an_address_is_told_once_even_the_move_that_the_leaders_death_causes() {
    let lab = Lab::builder(3).without_agents().file("secret", "sesame\n").start();
    let (receiver, secret) = (Receiver::http(), lab.path("secret").display().to_string());
    start_agents(&lab, &["--notify-url", &receiver.url(), "--notify-secret-file", &secret]);
    lab.settle();
    let (first, address) = (lab.leader(), v4(50));

    let web = lab.service("web").external_ips([address]).annotation("extip.io/preferred-nodes", first.name());
    web.apply();
    let bound = receiver.next(address);
    assert_eq!(bound.gist(), format!("address.bound {}", first.name()));
    assert_eq!(bound.json()["ports"], json!({"added": [tcp(80)], "removed": []}));
    assert!(bound.is_signed_with("sesame"));

    std::fs::write(&secret, "rotated").unwrap();
    let web = web.ports([("TCP", 443, 8443)]);
    web.apply();
    let changed = receiver.next(address);
    assert_eq!(changed.json()["ports"], json!({"added": [tcp(443)], "removed": [tcp(80)]}));
    assert!(changed.is_signed_with("rotated"));

    web.endpoints([Endpoint::ready(lab.node(2))]);
    let endpoints = receiver.next(address).json()["services"][0]["endpoints"].clone();
    assert_eq!((&endpoints[0]["node"], &endpoints[0]["ready"]), (&json!("n2"), &json!(true)));
    // The second family's slice may have come too late for that notice.
    if endpoints[1].is_null() {
        receiver.next(address);
    }
    pause(1.0);

    first.power_off();
    let second = lab.holder_among(lab.nodes_except(first), address);
    let moved = receiver.next(address);
    assert_eq!(moved.gist(), format!("address.moved {} {}", first.name(), second.name()));
    assert_eq!(moved.json()["cause"], "NodeLost");
    assert_eq!(lab.leader().name(), second.name(), "the node that saw the leader die does not wait out its Lease");
    pause(1.0);

    lab.nodes_except(first).iter().for_each(|node| node.agent().restart());
    lab.leader();
    pause(2.0);
    web.delete();
    let released = receiver.next(address);
    assert_eq!(released.gist(), format!("address.released {}", second.name()));
    assert_eq!(released.json()["ports"], json!({"added": [], "removed": [tcp(443)]}));
    assert_eq!(released.json()["services"][0]["name"], "web");
    receiver.assert_nothing_more();
    assert_eq!(events(&lab, "web").into_keys().collect::<Vec<_>>(), ["Bound", "Moved"]);
    assert!(events(&lab, "web").values().all(|messages| messages.len() == 1), "{:?}", events(&lab, "web"));
}

#[scenario]
fn a_failing_receiver_gets_the_newest_state_and_a_silent_one_delays_nothing() {
    let lab = Lab::builder(2).without_agents().start();
    let (healthy, failing) = (Receiver::http(), Receiver::http());
    failing.answer_with(503);
    let silent = TcpListener::bind((API_ADDRESS, 0)).unwrap();
    let silent_url = format!("http://{}/private-token", silent.local_addr().unwrap());
    start_agents(&lab, &["--notify-url", &silent_url, "--notify-url", &format!("{},{}", failing.url(), healthy.url())]);
    lab.settle();
    let address = v4(50);

    lab.place(lab.node(1), "web", [address]);
    assert_eq!(healthy.next(address).gist(), "address.bound n1");
    eventually("the notice is retried", || failing.requests().len() >= 2);
    lab.node(1).annotate("extip.io/drain", "true");
    assert_eq!(healthy.next(address).gist(), "address.moved n1 n2");
    eventually("the newer state is tried", || failing.find(|notice| notice["node"] == "n2").is_some());
    failing.answer_with(200);
    assert_eq!(failing.next(address).gist(), "address.bound n2");

    let agent = lab.leader().agent();
    agent.eventually_logs(&["INFO", "takes notices again"]);
    assert_eq!(agent.lines_with(&["WARN", "503"]).len(), 1);
    agent.eventually_logs(&["WARN", "no answer within 10 s"]);
    assert!(agent.lines_with(&["private-token"]).is_empty());
    assert!(agent.stop().success());
    [healthy, failing].iter().for_each(Receiver::assert_nothing_more);
}

#[scenario]
fn every_service_is_told_over_https_without_what_is_internal_to_the_cluster() {
    let lab = Lab::builder(1).without_agents().start();
    let (receiver, agent) = (Receiver::https(&lab), lab.node(1).agent());
    let start = |more: &[&str]| {
        let mut command = agent.command(extip_binary());
        command.args(["--notify-on", "services", "--notify-url", &receiver.url(), "--skip-services", "^kubernetes$"]);
        agent.spawn_command(command.args(more).env("SSL_CERT_FILE", lab.path("ca.crt")));
        agent.wait_until_ready();
    };
    let ports = |node_port: u16| json!([{"name": "http", "port": 80, "nodePort": node_port}]);
    let game = (lab.service("game").spec("type", "NodePort").spec("selector", json!({"app": "game"})))
        .spec("ports", ports(30_080))
        .annotation("kubectl.kubernetes.io/last-applied-configuration", "{}");
    game.apply();
    lab.api().patch(&game.path(), &json!({"metadata": {"annotations": {"note": "\u{1b}[2J\u{9b}"}}}));
    lab.service("mirrored").annotation("extip.io/ignore", "true").apply();

    start(&["--dry-run"]);
    pause(1.5);
    agent.stop();
    assert!(receiver.requests().is_empty());

    start(&[]);
    let added = receiver.next("default/game");
    assert_eq!(added.gist(), "service.added");
    assert_eq!(added.json()["services"][0]["manifest"]["metadata"]["annotations"], json!({"note": "\u{1b}[2J\u{9b}"}));
    assert!(!added.body.contains(char::is_control));
    let stored = game.get();
    let [uid, cluster_ip] =
        [&stored["metadata"]["uid"], &stored["spec"]["clusterIP"]].map(|text| text.as_str().unwrap());
    for internal in [uid, cluster_ip, "resourceVersion", "selector", "managedFields"] {
        assert!(!added.body.contains(internal), "{internal} in {}", added.body);
    }

    let game = game.spec("ports", ports(30_081));
    game.apply();
    let node_ports = receiver.next("default/game").json()["nodePorts"].clone();
    assert_eq!(node_ports, json!({"added": [tcp(30_081)], "removed": [tcp(30_080)]}));
    let game = game.label("tier", "edge");
    game.apply();
    let mut manifest = receiver.next("default/game").json()["services"][0]["manifest"].clone();
    assert_eq!(manifest["metadata"]["labels"], json!({"tier": "edge"}));

    pause(1.0);
    agent.stop();
    lab.service("late").apply();
    start(&[]);
    assert_eq!(receiver.next("default/late").gist(), "service.added");
    game.delete();
    assert_eq!(receiver.next("default/game").gist(), "service.removed");

    manifest["metadata"]["annotations"]["extip.io/ignore"] = "true".into();
    lab.api().create(&manifest);
    pause(1.0);
    receiver.assert_nothing_more();

    agent.stop();
    let finished = try_run(
        agent.command(extip_binary()).args([
            "--notify-url",
            "http://192.0.2.1:1/",
            "--notify-secret-file",
            "/run/lab/none",
        ]),
        "",
    );
    assert!(
        finished.code == Some(1) && finished.stderr.contains("--notify-secret-file /run/lab/none"),
        "{}",
        finished.stderr
    );
}
