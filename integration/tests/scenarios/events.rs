//! What the cluster is told: Events, and the annotations on Services.

use std::collections::BTreeMap;

use extip_lab::*;

/// The messages of a Service's Events, by reason.
pub fn events(lab: &Lab, service: &str) -> BTreeMap<String, Vec<String>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for event in lab.api().list(&format!("/api/v1/events?fieldSelector=source=extip,involvedObject.name={service}")) {
        let [reason, message] = ["reason", "message"].map(|field| event[field].as_str().unwrap().to_owned());
        found.entry(reason).or_default().push(message);
    }
    found
}

#[track_caller]
fn eventually_told(lab: &Lab, service: &str, reason: &str, parts: &[&str]) {
    eventually(&format!("{service} has an Event {reason} with {parts:?}"), || {
        let messages = events(lab, service).remove(reason).unwrap_or_default();
        messages.iter().any(|message| parts.iter().all(|part| message.contains(part)))
    });
}

#[track_caller]
fn eventually_annotated(service: &Service, key: &str, value: impl Into<Value>) {
    eventually_eq(key, value.into(), || service.get()["metadata"]["annotations"][key].clone());
}

#[scenario]
fn binds_moves_refusals_and_conflicts_are_told_once_and_idle_rewrites_not_at_all() {
    let lab = Lab::builder(2).flags(["--annotate-services"]).start();
    lab.settle();
    let web = (lab.service("web").external_ips([v4(50), v6(0x50)]).annotation("extip.io/preferred-nodes", "n1"))
        .spec("ports", json!([{"name": "http", "protocol": "TCP", "port": 80, "targetPort": "front"}]));
    web.apply();
    let [mut slice, _] = web.slices([Endpoint::ready(lab.node(1)), Endpoint::ready(lab.node(2))]);
    slice["ports"][0]["port"] = 8080.into();
    lab.api().apply(&slice);
    lab.foreign_host().add_address(v4(51));
    lab.service("taken").external_ips([v4(51)]).apply();
    lab.service("gateway").external_ips([v4(1)]).annotation("extip.io/port-guard", "\u{1b}[2J").apply();

    eventually_annotated(&web, "extip.io/holders", "198.51.100.50=n1,2001:db8::50=n1");
    eventually_annotated(&web, "extip.io/ports", "front=8080");
    eventually_told(&lab, "web", "Bound", &["198.51.100.50", "n1", "eth0"]);
    eventually_told(&lab, "taken", "InUse", &["198.51.100.51", &lab.foreign_host().mac()]);
    eventually_told(&lab, "gateway", "Gateway", &["198.51.100.1 ", "choose another address"]);
    eventually_told(&lab, "gateway", "Invalid", &["extip.io/port-guard", "\\u{1b}[2J"]);

    lab.node(1).annotate("extip.io/drain", "true");
    eventually_told(&lab, "web", "Moved", &["198.51.100.50 moved from n1 to n2", "Drained"]);
    eventually_annotated(&web, "extip.io/holders", "198.51.100.50=n2,2001:db8::50=n2");
    lab.api().patch(&web.path(), &json!({"metadata": {"annotations": {"extip.io/holders": "edited"}}}));
    eventually_annotated(&web, "extip.io/holders", "198.51.100.50=n2,2001:db8::50=n2");

    let version = web.get()["metadata"]["resourceVersion"].clone();
    let logs = || lab.nodes().iter().map(|node| node.agent().log()).collect::<Vec<_>>();
    let logged = logs();
    for round in 0..4 {
        slice["metadata"]["annotations"]["round"] = round.to_string().into();
        slice["endpoints"].as_array_mut().unwrap().reverse();
        lab.api().apply(&slice);
        pause(0.5);
    }
    assert_eq!(logs(), logged);
    lab.nodes().iter().for_each(|node| node.agent().restart());
    lab.leader();
    pause(2.0);
    assert_eq!(web.get()["metadata"]["resourceVersion"], version);

    lab.foreign_host().announce(v4(50));
    eventually_told(&lab, "web", "Conflict", &["198.51.100.50", "n2", &lab.foreign_host().mac()]);
    let counts = |service| {
        events(&lab, service).iter().map(|(reason, all)| format!("{} {reason}", all.len())).collect::<Vec<_>>()
    };
    assert_eq!(counts("web"), ["2 Bound", "1 Conflict", "2 Moved"]);
    assert_eq!(counts("taken"), ["1 InUse"]);
    assert_eq!(counts("gateway"), ["1 Gateway", "1 Invalid"]);

    lab.api().patch(&web.path(), &json!({"spec": {"externalIPs": null, "externalTrafficPolicy": null}}));
    eventually_annotated(&web, "extip.io/holders", Value::Null);
    eventually_annotated(&web, "extip.io/ports", Value::Null);
}

#[scenario]
fn a_move_during_an_api_outage_is_told_when_it_ends() {
    let lab = Lab::builder(2).flags(["--annotate-services"]).start();
    lab.settle();
    lab.place(lab.node(1), "web", [v4(50)]);
    eventually_told(&lab, "web", "Bound", &["n1"]);

    lab.control_plane().stop();
    lab.node(1).lose_carrier();
    lab.node(2).eventually_holds([v4(50)]);
    for path in ["/healthz", "/readyz"] {
        assert!(lab.node(2).agent().http_get(path).unwrap().is_success(), "{path}");
    }
    lab.control_plane().start();

    eventually_told(&lab, "web", "Moved", &["from n1 to n2"]);
    eventually_annotated(&lab.service("web"), "extip.io/holders", "198.51.100.50=n2");
    assert_eq!(events(&lab, "web").values().flatten().count(), 2, "{:?}", events(&lab, "web"));
}

#[scenario]
fn without_permission_to_tell_the_agent_warns_once_and_serves() {
    let lab = Lab::builder(1).flags(["--annotate-services"]).without_agents().start();
    let reading = rule("*", &["*"], &["list", "watch"]);
    lab.api().grant("extip", &[reading, rule("coordination.k8s.io", &["leases"], &["*"])]);
    lab.start_agents();

    for host in [50, 51, 52] {
        lab.service(&format!("web-{host}")).external_ips([v4(host)]).apply();
    }

    lab.node(1).eventually_holds([v4(50), v4(51), v4(52)]);
    let agent = lab.node(1).agent();
    agent.eventually_logs(&["WARN", "cannot annotate", "--annotate-services"]);
    pause(2.5);
    assert_eq!(agent.lines_with(&["WARN", "cannot create Events", "forbidden"]).len(), 1);
    assert_eq!(agent.lines_with(&["WARN", "cannot annotate"]).len(), 1);
}
