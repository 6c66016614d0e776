//! `extip explain`.

use extip_lab::*;

use super::*;

/// Two pods, which give the port name `web` different numbers.
fn add_pods(lab: &Lab) {
    for (pod, address, node, port) in [("web-a", "10.244.1.5", "n1", 8080), (HOSTILE, "10.244.2.5", "n2", 9090)] {
        lab.api().create(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
            "metadata": { "name": format!("web-{node}"), "namespace": "shop", "labels": { "kubernetes.io/service-name": "web" } },
            "ports": [{ "name": "http", "port": port }],
            "endpoints": [{ "addresses": [address], "nodeName": node, "targetRef": { "kind": "Pod", "name": pod } }],
        }));
    }
}

#[scenario]
fn explain_tells_the_whole_story_from_any_of_a_services_addresses() {
    let lab = Lab::builder(4).without_agents().start();
    lab.nodes()[..3].iter().for_each(|node| node.agent().start());
    lab.api().create_namespace("shop");
    lab.node(2).annotate("extip.io/drain", "true");
    let ports = json!([{ "name": "http", "protocol": "TCP", "port": 80, "targetPort": "web" }]);
    let web = lab.service("shop/web").external_ips([v4(50)]).local().spec("ports", ports);
    let web = web.annotation("extip.io/port-guard", HOSTILE);
    lab.api().create(&web.to_json());

    let unserved = eventually_prints(&lab, &["explain", "shop/web"], &["State", "NoLocalEndpoint"]);
    assert_line(&unserved, &["Fix", "get a pod ready"]);
    assert_line(&unserved, &["80/TCP", "unresolved (web)"]);
    assert_line(&unserved, &["DNS name", "web.shop.svc.cluster.local"]);

    lab.api().apply(&json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "coredns", "namespace": "kube-system" },
        "data": { "Corefile": ".:53 {\n  kubernetes corp.example in-addr.arpa ip6.arpa {\n  }\n}\n" },
    }));
    add_pods(&lab);
    lab.node(1).eventually_holds([v4(50)]);
    let story = eventually_prints(&lab, &["explain", "198.051.100.050"], &["Holder", "n1 on eth0"]);
    for parts in [
        &["Claimed by", "shop/web"][..],
        &["DNS name", "web.shop.svc.corp.example"],
        &["80/TCP", "http", "8080,9090 (web)"],
        &["10.244.1.5", "web-a", "n1", "Ready"],
        &["n2", "Drained"],
        &["n3", "NoLocalEndpoint"],
        &["n4", "AgentDown"],
        &["Problem", "extip.io/port-guard", "forged"],
    ] {
        assert_line(&story, parts);
    }
    assert_inert(&story);

    let cluster_ip = web.get()["spec"]["clusterIP"].as_str().unwrap().to_owned();
    let by_name = json(&lab, &["explain", "shop/web"]);
    for subject in ["198.51.100.50", &cluster_ip, "10.244.2.5", "web"] {
        let by_address = json(&lab, &["explain", subject]);
        assert_eq!(by_address["services"], by_name["services"], "{subject}");
        assert_eq!(by_address["addresses"][0]["holders"], json!(["n1"]), "{subject}");
    }
    let node_port = web.get()["spec"]["ports"][0]["nodePort"].clone();
    let port = json!({ "name": "http", "protocol": "TCP", "port": 80, "nodePort": node_port, "targetName": "web", "targetPorts": [8080, 9090] });
    assert_eq!(by_name["services"][0]["ports"], json!([port]));
    assert_eq!(by_name["services"][0]["endpoints"][1]["pod"], HOSTILE);
    assert_inert(&text(&lab, &["explain", "shop/web", "-o", "json"]));

    lab.service("picky").external_ips([v4(51), v6(0x51)]).annotation("extip.io/node-selector", "zone=moon").apply();
    let picky = eventually_prints(&lab, &["explain", "picky"], &["State", "NoEligibleNode"]);
    assert_line(&picky, &["Fix", "change the selector"]);
    assert_line(&picky, &["2001:db8::51", "RequireDualStack"]);
    lab.service("shy").external_ips([v4(52)]).annotation("extip.io/ignore", "true").apply();
    eventually_prints(&lab, &["explain", "198.51.100.52"], &["Problem", "extip.io/ignore"]);

    assert_fails(&lab.extip(&["explain", "default/web"]), &["no Service default/web", "shop/web"]);
    assert_fails(&lab.extip(&["explain", "198.51.100.12"]), &["the node n2's own"]);
    assert_eq!(lab.extip(&["explain", "198.51.100.256"]).code, Some(2));
}
