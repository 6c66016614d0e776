//! LoadBalancer Services get addresses from pools, keep them, and are told why when they must wait.

use extip_lab::*;

pub fn with_pool(nodes: usize, addresses: &[&str]) -> Lab {
    let lab = Lab::builder(nodes).without_agents().start();
    lab.define_pools();
    lab.pool("lan", json!({ "addresses": addresses }));
    lab.start_agents();
    lab
}

fn status_of(lab: &Lab, pool: &str) -> Value {
    lab.api().get(&format!("{POOLS}/{pool}"))["status"].take()
}

#[scenario]
fn a_waiting_service_is_told_why_and_served_once_the_cause_is_gone() {
    let lab = Lab::with_nodes(2);
    let balancer = |name| lab.service(name).load_balancer();
    lab.service("old").external_ips([v4(50)]).apply();
    lab.eventually_serves([v4(50)]);
    let web = balancer("web");
    lab.eventually_warns(web.apply(), "NoPool", "no AddressPool exists");

    // Network, gateway, client, foreign host, two nodes, an external IP, two free addresses, broadcast.
    let addresses =
        ["198.51.100.0 - 198.51.100.3", "198.51.100.11-198.51.100.12", "198.51.100.50-198.51.100.52", "198.51.100.255"];
    lab.define_pools();
    lab.pool("lan", json!({ "addresses": addresses }));
    web.eventually_gets([v4(51)]);
    lab.client().eventually_reaches([v4(51)]);
    assert_eq!(web.assignment()["message"], "198.51.100.51 from pool lan");

    let dns = balancer("dns").annotation("metallb.universe.tf/allow-shared-ip", "dns");
    dns.apply().eventually_gets([v4(52)]);
    let (late, pinned) = (balancer("late"), balancer("pinned").spec("loadBalancerIP", "198.51.100.51"));
    let sharer = balancer("sharer").annotation("extip.io/sharing-key", "dns");
    let dual = balancer("dual").dual_stack().annotation("purelb.io/service-group", "both");
    lab.pool("both", json!({ "addresses": ["198.51.100.70"], "autoAssign": false }));
    lab.eventually_warns(late.apply(), "PoolExhausted", "pool lan");
    lab.eventually_warns(pinned.apply(), "AddressTaken", "default/web");
    lab.eventually_warns(sharer.apply(), "PortCollision", "80/TCP");
    lab.eventually_warns(dual.apply(), "FamilyUnavailable", "IPv6");
    eventually("the condition says why too", || late.assignment()["reason"] == "PoolExhausted");
    eventually("the pool is counted", || status_of(&lab, "lan")["free"] == 0);
    let table = lab.api().kubectl(&["get", "addresspools", "lan"], "");
    assert!(table.split_whitespace().collect::<Vec<_>>().windows(3).any(|row| row == ["3", "0", "True"]), "{table}");

    sharer.ports([("UDP", 80, 8080)]).apply().eventually_gets([v4(52)]);
    lab.pool("both", json!({ "addresses": ["198.51.100.70", "2001:DB8::105/120"], "autoAssign": false }));
    dual.eventually_gets([v4(70), v6(0x100)]);
    lab.service("web").apply();
    pinned.eventually_gets([v4(51)]);
    assert_eq!(web.assignment(), Value::Null);
    lab.foreign_host().remove_address(v4(3));
    late.eventually_gets([v4(3)]);
    pinned.delete();
    eventually_eq("what is bound", ips([v4(3), v4(50), v4(52), v4(70), v6(0x100)]), || {
        lab.placement().into_keys().collect()
    });
}

#[scenario]
fn a_bad_pool_reports_its_fault_and_the_others_apply_their_rules() {
    let lab = Lab::builder(2).second_link().without_agents().start();
    lab.define_pools();
    lab.start_agents();
    let no_values = json!({ "matchExpressions": [{ "key": "zone", "operator": "In" }] });
    for (spec, message) in [
        (json!({ "addresses": [] }), "at least 1"),
        (json!({ "addresses": ["lan"] }), "must be an address"),
        (json!({ "addresses": ["10.0.0.1, 10.0.0.2"] }), "an item of the list"),
        (json!({ "addresses": ["10.0.0.1"], "nodeSelector": no_values }), "need values"),
    ] {
        let refusal = lab.api().try_apply(&address_pool("refused", spec));
        assert!(refusal.status == 422 && refusal.body.contains(message), "{}", refusal.body);
    }
    for (name, range) in [("reversed", "198.51.100.90-198.51.100.80"), ("mixed", "198.51.100.90-2001:db8::90")] {
        lab.pool(name, json!({ "addresses": ["198.51.100.99", range], "priority": 1 }));
        eventually("the pool is not Ready", || status_of(&lab, name)["conditions"][0]["status"] == "False");
        let message = status_of(&lab, name)["conditions"][0]["message"].to_string();
        assert!(message.contains(range), "{message}");
    }

    lab.pool("lan", json!({ "addresses": ["198.51.100.60-198.51.100.61"], "exclude": ["198.51.100.60"] }));
    lab.pool("overlapping", json!({ "addresses": ["198.51.100.61-198.51.100.62"] }));
    lab.service("one").load_balancer().apply().eventually_gets([v4(61)]);
    lab.service("two").load_balancer().apply().eventually_gets([v4(62)]);

    let (edge, address) = (json!({ "matchLabels": { "tier": "edge" } }), ip("203.0.113.50"));
    lab.node(2).label("tier", "edge");
    lab.pool(
        "dmz",
        json!({ "addresses": [address], "namespaceSelector": edge, "nodeSelector": edge, "interfaces": ["vlan0"] }),
    );
    let service = lab.service("three").load_balancer();
    lab.eventually_warns(service.apply(), "PoolExhausted", "lan, overlapping");
    lab.api().patch("/api/v1/namespaces/default", &json!({ "metadata": { "labels": { "tier": "edge" } } }));
    service.eventually_gets([address]);
    lab.eventually_only_on(lab.node(2), [address]);
    assert_eq!(lab.node(2).address(address).unwrap().interface, "vlan0");

    lab.pool("dmz", json!({ "addresses": [address], "nodeSelector": { "matchLabels": { "tier": "core" } }, "interfaces": ["vlan0"] }));
    lab.node(1).label("tier", "core");
    lab.eventually_only_on(lab.node(1), [address]);

    let recorder = lab.record();
    lab.api().delete(&format!("{POOLS}/dmz"));
    lab.eventually_warns(&service, "PoolChanged", "no longer in pool dmz");
    lab.node(1).agent().restart();
    lab.settle();
    recorder.assert_untouched([address]);
}

#[scenario]
fn assignments_outlast_twenty_restarts_and_whatever_happens_to_their_pool() {
    let lab = with_pool(1, &["198.51.100.60-198.51.100.62"]);
    let addresses = [v4(60), v4(61), v4(62)];
    let services = ["c", "b", "a"].map(|name| lab.service(name).load_balancer());
    for (service, address) in services.iter().zip(addresses) {
        service.apply().eventually_gets([address]);
    }
    let waiting = lab.service("a-waiting").load_balancer();
    lab.eventually_warns(waiting.apply(), "PoolExhausted", "lan");
    lab.node(1).eventually_holds(addresses);
    let versions = || services.each_ref().map(|service| service.get()["metadata"]["resourceVersion"].take());
    let holder = || lab.api().get(&lab.leader_lease())["spec"]["holderIdentity"].take();
    let (before, recorder) = (versions(), lab.record());

    for restart in 0..20 {
        let previous = holder();
        if restart % 2 == 0 {
            lab.node(1).agent().stop();
        }
        lab.node(1).agent().kill();
        lab.node(1).agent().start();
        eventually("it leads again", || ![&previous, &Value::Null].contains(&&holder()));
    }
    assert_eq!(versions(), before);

    lab.pool("lan", json!({ "addresses": ["198.51.100.60-198.51.100.61"] }));
    lab.eventually_warns(&services[2], "PoolChanged", "198.51.100.62 is no longer in pool lan");
    lab.pool("renamed", json!({ "addresses": ["198.51.100.60-198.51.100.61"] }));
    lab.api().delete(&format!("{POOLS}/lan"));
    lab.eventually_warns(&services[1], "PoolChanged", "now from pool renamed");
    eventually("the record follows", || services[0].assignment()["message"] == "198.51.100.60 from pool renamed");
    lab.api().delete("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/addresspools.extip.io");
    lab.eventually_warns(&services[0], "PoolChanged", "no longer in pool renamed");
    lab.node(1).agent().restart();
    lab.settle();

    assert_eq!(services.each_ref().map(Service::ingress), addresses.map(|address| ips([address])));
    assert!(waiting.ingress().is_empty());
    recorder.assert_untouched(addresses);
}

#[scenario]
fn the_policy_local_keeps_the_clients_address() {
    let lab = with_pool(2, &["198.51.100.60", "2001:db8::60"]);
    let _backend = lab.node(2).serve_http(8080);
    lab.nodes().iter().for_each(|node| node.start_kube_proxy(ProxyMode::Newest));

    lab.service("web").load_balancer().dual_stack().local().apply().endpoints([Endpoint::ready(lab.node(2))]);

    lab.eventually_only_on(lab.node(2), [v4(60), v6(0x60)]);
    for (address, client) in [(v4(60), lab.client().ipv4()), (v6(0x60), lab.client().ipv6())] {
        assert_eq!(eventually_some("a page", || lab.client().fetch(address, 80)), format!("n2 {client}"));
    }
}
