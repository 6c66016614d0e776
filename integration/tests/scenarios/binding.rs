//! One node: which addresses appear on which interface, and when they leave.

use std::net::IpAddr;

use extip_lab::*;

#[scenario]
fn the_interface_holds_exactly_the_union_of_all_claims() {
    let [a, b, c, d, e] = [50, 51, 52, 53, 54].map(v4);
    let lab = Lab::builder(1).without_agents().start();
    let node = lab.node(1);
    for mask in [24, 32] {
        node.agent().flags(["--iface", "eth0", "--mask", &mask.to_string(), "--resync", "500ms"]).start();
        lab.service("first").external_ips([a, b]).apply();
        lab.service("second").external_ips([a, b, c]).apply();
        lab.service("third").external_ips([d]).apply();
        node.eventually_holds([a, b, c, d]);
        assert_eq!(node.address(a).unwrap().prefix, mask);
        let (recorder, traffic) = (lab.record(), lab.client().traffic(a));

        lab.service("third").external_ips([e]).apply();
        node.eventually_holds([a, b, c, e]);
        lab.service("third").delete();
        node.eventually_holds([a, b, c]);
        lab.service("second").delete();
        node.eventually_holds([a, b]);

        traffic.assert_nothing_lost();
        recorder.assert_untouched([a, b]);
        lab.service("first").delete();
        node.eventually_holds_nothing();
        node.agent().stop();
    }
}

#[scenario]
fn a_bound_address_is_announced_and_never_becomes_the_nodes_source() {
    let addresses = [v4(50), v6(0x50)];
    let lab = Lab::builder(1).without_agents().start();
    let node = lab.node(1);
    let _backend = lab.foreign_host().serve_http(8080);
    for masks in [["--mask=32", "--mask6=128"], ["--mask=24", "--mask6=64"]] {
        let sniffer = lab.sniff();
        node.agent().flags(masks).start();

        lab.service("web").external_ips(addresses).apply();

        node.eventually_holds(addresses);
        for address in addresses {
            let bound = node.address(address).unwrap();
            assert!(bound.is_usable() && bound.is_deprecated(), "{bound:?}");
            eventually("it is announced", || sniffer.announcers(address).contains(&"n1".to_owned()));
        }
        lab.client().eventually_reaches(addresses);
        for (peer, own) in [(lab.foreign_host().ipv4(), node.ipv4()), (lab.foreign_host().ipv6(), node.ipv6())] {
            assert_eq!(eventually_some("a page", || node.fetch(peer, 8080)), format!("foreign {own}"));
        }
        // The nearest neighbour of our address, and a destination beyond the gateway.
        assert_eq!([v4(51), ip("203.0.113.9")].map(|to| node.source_for(to)), [node.ipv4(); 2]);
        assert_eq!([v6(0x51), ip("2001:db8:9::9")].map(|to| node.source_for(to)), [node.ipv6(); 2]);

        lab.service("web").delete();
        node.eventually_holds_nothing();
        node.agent().stop();
    }
}

#[scenario]
fn every_spelling_of_an_address_is_one_claim() {
    let lab = Lab::with_nodes(1);
    let meant = [v6(0x50), v6(0x51), v4(52), v4(53), v4(54)];
    let spelled = [
        "2001:DB8::50",
        "2001:0db8:0000:0000:0000:0000:0000:0051",
        "198.051.100.052",
        "::ffff:198.51.100.53",
        "198.51.100.54",
        "198.51.100.54",
    ];
    lab.service("odd").external_ips(spelled).apply();
    lab.node(1).eventually_holds(meant);
    let recorder = lab.record();

    lab.service("plain").external_ips(meant).apply();
    lab.service("odd").external_ips([v4(60)]).apply();

    lab.node(1).eventually_holds(meant.into_iter().chain([v4(60)]));
    recorder.assert_untouched(meant);
    lab.service("plain").delete();
    lab.node(1).eventually_holds([v4(60)]);
}

#[scenario]
fn an_address_follows_its_subnet_until_flags_name_another_interface_or_mask() {
    let (served, management, elsewhere) = (v4(50), ip("192.0.2.50"), ip("198.18.0.1"));
    let lab = Lab::with_nodes(1);
    let node = lab.node(1);
    let places = |address: IpAddr| -> Vec<String> {
        let copies = node.addresses().into_iter().filter(|found| found.ip == address);
        copies.map(|found| format!("{}/{}", found.interface, found.prefix)).collect()
    };
    let eventually_at = |address, place: &str| eventually_eq("its place", vec![place.to_owned()], || places(address));

    lab.service("web").external_ips([served, management, elsewhere, v6(0x50)]).apply();
    eventually_at(served, "eth0/32");
    eventually_at(management, "mgmt0/32");
    eventually_at(elsewhere, "eth0/32");
    eventually_at(v6(0x50), "eth0/128");

    node.agent().flags(["--mask=24", "--mask6=64"]).restart();
    eventually_at(served, "eth0/24");
    eventually_at(v6(0x50), "eth0/64");

    node.agent().flags(["--iface=mgmt0"]).restart();
    eventually_at(served, "mgmt0/32");
    eventually_at(elsewhere, "mgmt0/32");
    eventually_at(v6(0x50), "mgmt0/128");

    node.agent().flags(["--iface=eth0", "--iface=mgmt0"]).restart();
    eventually_at(served, "eth0/32");
    eventually_at(management, "mgmt0/32");
}

#[scenario]
fn filters_choose_the_services() {
    let flags = ["--namespaces=default,shop", "--selector=expose in (yes)", "--skip-services=^test-"];
    let lab = Lab::builder(1).flags(flags).start();
    lab.api().create_namespace("shop");
    lab.api().create_namespace("other");
    let exposed = |name, host| lab.service(name).label("expose", "yes").external_ips([v4(host)]);

    exposed("other/web", 60).apply();
    exposed("test-web", 61).apply();
    exposed("ignored", 62).annotation("extip.io/ignore", "true").apply();
    lab.service("unlabelled").external_ips([v4(63)]).apply();
    exposed("web", 50).apply();
    exposed("shop/web", 51).apply();
    lab.node(1).eventually_holds([v4(50), v4(51)]);

    exposed("web", 50).label("expose", "no").apply();
    exposed("shop/web", 51).annotation("extip.io/ignore", "true").apply();
    exposed("ignored", 62).apply();
    lab.node(1).eventually_holds([v4(62)]);
}

#[scenario]
fn a_failing_job_blocks_no_other_and_succeeds_once_it_can() {
    let lab = Lab::builder(1).flags(["--iface=eth0", "--placement=every-node"]).start();
    let node = lab.node(1);
    node.sysctl("ipv6/conf/eth0/disable_ipv6", 1);

    lab.service("refused").external_ips([v6(0x50)]).apply();
    node.agent().eventually_logs(&["WARN", "2001:db8::50"]);
    lab.service("fine").external_ips([v4(50)]).apply();

    node.eventually_holds([v4(50)]);
    pause(3.0);
    let lines = node.agent().lines_about(v6(0x50));
    assert!(lines.len() <= 2, "retries should be silent: {lines:#?}");
    eventually("retries are counted", || node.agent().metric("extip_retries_total") >= Some(2.0));
    node.sysctl("ipv6/conf/eth0/disable_ipv6", 0);
    node.eventually_holds([v4(50), v6(0x50)]);
}

#[scenario]
fn changes_made_while_the_agent_was_down_are_caught_up_without_a_flap() {
    let kept = [v4(50), v6(0x50)];
    let lab = Lab::with_nodes(1);
    let (node, agent) = (lab.node(1), lab.node(1).agent());
    lab.service("kept").external_ips(kept).apply();
    node.eventually_holds(kept);
    let recorder = lab.record();

    let stops: [&dyn Fn(); 2] = [&|| assert!(agent.stop().success()), &|| agent.kill()];
    for stop in stops {
        lab.service("deleted").external_ips([v4(51), v6(0x51)]).apply();
        lab.service("changed").external_ips([v4(52)]).apply();
        node.eventually_holds(kept.into_iter().chain([v4(51), v6(0x51), v4(52)]));

        stop();
        lab.service("deleted").delete();
        lab.service("changed").external_ips([v4(53)]).apply();
        agent.start();

        node.eventually_holds(kept.into_iter().chain([v4(53)]));
    }
    recorder.assert_untouched(kept);
}
