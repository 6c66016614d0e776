//! The API server answers, but what it stores goes back in time, is deleted, or cannot be written.

use std::time::{Duration, Instant};

use extip_lab::*;

const CAUGHT_UP: Duration = Duration::from_secs(60);

#[scenario]
fn agents_catch_up_after_etcd_is_restored_from_a_backup() {
    let lab = Lab::builder(2).without_agents().start();
    lab.define_pools();
    lab.pool("lan", json!({ "addresses": ["198.51.100.60-198.51.100.69"] }));
    lab.start_agents();
    lab.place(lab.node(1), "kept", [v4(50)]);
    lab.service("deleted").external_ips([v4(51)]).apply();
    lab.holder(v4(51));
    lab.control_plane().back_up();
    lab.control_plane().advance_to(lab.control_plane().revision() + 1_000);
    lab.service("deleted").delete();
    lab.service("lost").external_ips([v4(52)]).apply();
    lab.holder(v4(52));
    let recorder = lab.record();

    lab.control_plane().restore_backup();
    lab.service("later").load_balancer().apply();

    let start = Instant::now();
    within(CAUGHT_UP, "the restored Services are served, and no others", || {
        lab.placement().into_keys().eq([v4(50), v4(51), v4(60)])
    });
    println!("caught up after {:?}", start.elapsed());
    lab.eventually_serves([v4(50), v4(51), v4(60)]);
    lab.client().eventually_reaches([v4(50), v4(51), v4(60)]);
    recorder.assert_untouched([v4(50)]);
}

/// Neither the revision nor the number of Services gives this restore away.
#[scenario]
fn a_restore_is_noticed_after_the_revision_has_passed_its_old_value() {
    let lab = Lab::with_nodes(2);
    lab.service("web").external_ips([v4(50)]).apply();
    lab.holder(v4(50));
    lab.control_plane().back_up();
    lab.control_plane().advance_to(lab.control_plane().revision() + 200);
    lab.service("web").external_ips([v4(51)]).apply();
    lab.holder(v4(51));
    for node in lab.nodes() {
        let heartbeat = || lab.api().get(&format!("{}/extip-node-{}", lab.leases(), node.name()));
        let before = heartbeat();
        eventually("a heartbeat that the backup lacks", || heartbeat() != before);
    }
    pause(0.5);
    let revision = lab.control_plane().revision();

    lab.nodes().iter().for_each(Node::cut_from_api);
    lab.control_plane().restore_backup();
    lab.control_plane().advance_to(revision + 50);
    lab.nodes().iter().for_each(Node::reconnect_to_api);

    within(CAUGHT_UP, "the restored address is served, and no other", || lab.placement().into_keys().eq([v4(50)]));
    lab.client().eventually_reaches([v4(50)]);
}

#[scenario]
fn each_address_has_one_holder_while_the_leases_namespace_is_gone() {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(1), "old", [v4(50)]);
    let recorder = lab.record();

    // The lab has no namespace controller, so this does its work.
    let namespace = format!("/api/v1/namespaces/{AGENT_NAMESPACE}");
    lab.api().delete(&namespace);
    eventually("the Leases stay deleted", || {
        lab.api().delete(&lab.leases());
        pause(1.0);
        lab.api().list(&lab.leases()).is_empty()
    });
    let mut finalized = lab.api().get(&namespace);
    finalized["spec"]["finalizers"] = json!([]);
    lab.api().request("PUT", &format!("{namespace}/finalize"), &finalized).json();
    assert!(lab.api().find(&namespace).is_none());

    let new = [v4(51), v4(52), v4(53), v4(54), v6(0x51), v6(0x52)];
    lab.service("new").external_ips(new).apply();
    lab.client().eventually_reaches(new);
    pause(4.0);
    for address in new {
        assert_eq!(recorder.history(address).len(), 1, "{address}: {:?}", recorder.history(address));
    }
    recorder.assert_untouched([v4(50)]);

    let all = [&new[..], &[v4(50)]].concat();
    lab.node(1).power_off();
    lab.eventually_serves(&all);
    lab.client().eventually_reaches(&all);

    let recorder = lab.record();
    lab.api().create_namespace(AGENT_NAMESPACE);
    eventually("the reports are back", || lab.extip(&["status"]).stdout.matches("Held").count() == all.len());
    recorder.assert_nothing_moved();
}

#[scenario]
fn an_address_that_the_api_server_has_given_up_is_usable_again() {
    let lab = Lab::builder(2).api_server_flags(["--endpoint-reconciler-type=none"]).without_agents().start();
    let advertise = |addresses: &[std::net::IpAddr]| {
        let labels = json!({ "kubernetes.io/service-name": "kubernetes" });
        lab.api().apply(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": { "name": "kubernetes", "namespace": "default", "labels": labels },
            "endpoints": addresses.iter().map(|address| json!({ "addresses": [address] })).collect::<Value>(),
        }));
    };
    advertise(&[v4(50), v4(60), v4(70)]);
    lab.define_pools();
    lab.pool("lan", json!({ "addresses": ["198.51.100.60/32"] }));
    lab.start_agents();
    lab.service("external").external_ips([v4(50), v4(70)]).apply();
    let balanced = lab.service("balanced").load_balancer();
    balanced.apply();
    eventually("both are refused", || {
        let status = lab.extip(&["status"]).stdout;
        status.matches("ApiServer").count() == 2 && status.contains("PoolExhausted")
    });

    advertise(&[v4(70)]);

    balanced.eventually_gets([v4(60)]);
    lab.eventually_serves([v4(50), v4(60)]);
    lab.client().eventually_reaches([v4(50), v4(60)]);
    assert!(lab.holders(v4(70)).is_empty());
}

#[scenario]
fn a_refused_report_is_a_warning_and_no_command_believes_the_stale_one() {
    let lab = Lab::with_nodes(2);
    lab.settle();
    let policy = refuse_writes_to(&lab, "extip-state-n1");

    lab.service("web").external_ips([v4(50)]).annotation("extip.io/preferred-nodes", "n1").apply();
    lab.eventually_only_on(lab.node(1), [v4(50)]);
    lab.client().eventually_reaches([v4(50)]);

    let says_stale = |finished: Finished, code| {
        let text = format!("{}{}", finished.stdout, finished.stderr);
        assert!(text.contains("the report of n1 is stale") && text.contains("not today"), "{finished:?}");
        assert!(finished.code == Some(code) && !text.contains("held no address"), "{finished:?}");
    };
    says_stale(lab.extip(&["drain", "n1", "--timeout=8s"]), 1);
    lab.node(1).agent().eventually_logs(&["WARN", "422", "not today"]);
    says_stale(lab.extip(&["undrain", "n1"]), 0);
    says_stale(lab.extip(&["status"]), 0);
    says_stale(lab.extip(&["explain", "198.51.100.50"]), 0);
    says_stale(lab.extip(&["rebalance"]), 1);
    says_stale(try_run(lab.node(1).agent().command(extip_binary()).arg("doctor"), ""), 1);
    assert_eq!(lab.holders(v4(50)), [lab.node(1)]);

    lab.api().delete(&policy);
    eventually("the report is believed again", || {
        let status = lab.extip(&["status"]);
        status.stdout.contains("Held") && status.stderr.is_empty()
    });
    let drained = lab.extip(&["drain", "n1"]);
    assert!(drained.stdout.contains("1 address left it"), "{drained:?}");
    lab.eventually_only_on(lab.node(2), [v4(50)]);
}

#[scenario]
fn an_agent_whose_first_report_is_refused_serves_and_is_named_by_status() {
    let lab = Lab::builder(3).without_agents().start();
    refuse_writes_to(&lab, "extip-state-n3");
    lab.start_agents();
    let addresses = Vec::from_iter((50..70).map(v4));

    lab.service("web").external_ips(&addresses).apply();

    lab.client().eventually_reaches(&addresses);
    pause(3.0);
    lab.eventually_serves(&addresses);
    assert!(lab.extip(&["status"]).stderr.contains("the report of n3 is stale"));
}

/// Has an admission policy answer 422 to each write of this Lease. Returns the path whose deletion ends that.
fn refuse_writes_to(lab: &Lab, lease: &str) -> String {
    const VERSION: &str = "admissionregistration.k8s.io/v1";
    let leases = json!({
        "apiGroups": ["coordination.k8s.io"], "apiVersions": ["*"], "resources": ["leases"],
        "operations": ["CREATE", "UPDATE"],
    });
    let validation =
        json!({ "expression": format!("!object.metadata.name.startsWith('{lease}')"), "message": "not today" });
    lab.api().apply(&json!({
        "apiVersion": VERSION, "kind": "ValidatingAdmissionPolicy", "metadata": { "name": "refuse" },
        "spec": { "matchConstraints": { "resourceRules": [leases] }, "validations": [validation] },
    }));
    let binding = lab.api().apply(&json!({
        "apiVersion": VERSION, "kind": "ValidatingAdmissionPolicyBinding", "metadata": { "name": "refuse" },
        "spec": { "policyName": "refuse", "validationActions": ["Deny"] },
    }));
    let trial = json!({ "metadata": { "name": format!("{lease}-trial") } });
    let path = format!("{}?dryRun=All", lab.leases());
    eventually("the policy is in force", || lab.api().request("POST", &path, &trial).status == 422);
    path_of(&binding)
}
