//! The lab's own instruments must see what is there, or every other scenario would pass falsely.

use std::time::Duration;

use extip_lab::*;

#[scenario]
fn the_instruments_see_each_fault() {
    let lab = Lab::builder(2).second_link().without_agents().start();
    let (n1, n2, client) = (lab.node(1), lab.node(2), lab.client());
    let (recorder, sniffer) = (lab.record(), lab.sniff());

    for address in [v4(50), v6(0x50)] {
        assert!(!client.reaches(address));
        n1.add_address(address);
        client.eventually_reaches([address]);
        assert_eq!(client.neighbour(address), Some(n1.mac()));
        assert!(!n1.holds(address), "it has no mark");

        let steady = client.traffic(address);
        pause(0.2);
        steady.assert_nothing_lost();

        let faults: [[&dyn Fn(); 2]; 5] = [
            [&|| n1.vanish(), &|| n1.reappear()],
            [&|| n1.lose_carrier(), &|| n1.regain_carrier()],
            [&|| lab.partition(&[n1], &[client, n2]), &|| lab.heal()],
            [&|| lab.block_echo(&[n1, client]), &|| lab.heal()],
            [&|| lab.lose_packets(90), &|| lab.heal()],
        ];
        for [cause, repair] in faults {
            let traffic = client.traffic(address);
            cause();
            pause(0.3);
            repair();
            traffic.eventually_flows();
            let report = traffic.stop();
            assert!(report.lost > 0 && report.longest_gap > Duration::from_millis(20), "{report:?}");
        }

        n1.remove_address(address);
        assert_eq!(recorder.history(address), ["+n1", "-n1"]);
    }

    lab.foreign_host().announce(v4(51));
    eventually_eq("announcers", vec!["foreign".to_owned()], || sniffer.announcers(v4(51)));
    n2.ip("address add 203.0.113.50/32 dev vlan0");
    client.eventually_reaches(["203.0.113.50"]);
}

#[scenario]
fn the_control_plane_enforces_roles_and_outlives_its_faults() {
    let lab = Lab::builder(1).without_agents().start();
    let web = lab.service("web").dual_stack().external_ips([v4(50)]);
    web.apply().endpoints([Endpoint::ready(lab.node(1))]);

    let reader = lab.api().user("reader", &[rule("", &["services"], &["list"])]);
    let lists = |kind| {
        let mut kubectl = lab.node(1).command("kubectl");
        kubectl.env("KUBECONFIG", &reader).arg("--cache-dir").arg(lab.path("cache"));
        try_run(kubectl.args(["get", "--raw", &format!("/api/v1/{kind}")]), "").code == Some(0)
    };
    eventually("the reader may list Services", || lists("services"));
    assert!(!lists("nodes"));

    let mut events = lab.api().watch("/api/v1/nodes");
    lab.node(1).set_cordoned(true);
    assert_eq!(events.next().unwrap()["object"]["spec"]["unschedulable"], true);

    lab.control_plane().compact();
    lab.control_plane().stop();
    assert!(!lists("services"));
    lab.control_plane().start_etcd();
    lab.control_plane().start();
    assert_eq!(web.get()["spec"]["externalIPs"], json!([v4(50)]));
}

#[scenario]
fn kube_proxy_leads_to_a_backend_in_both_modes() {
    let lab = Lab::builder(2).without_agents().start();
    let _backend = lab.node(1).serve_http(8080);
    let _echo = lab.node(1).serve_udp_echo(5353);
    let web = lab.service("web").dual_stack().ports([("TCP", 80, 8080), ("UDP", 53, 5353)]);
    web.external_ips([v4(50), v6(0x50), v4(51), v6(0x51)]).apply().endpoints([Endpoint::ready(lab.node(1))]);

    let modes = [(ProxyMode::Newest, [v4(50), v6(0x50)]), (ProxyMode::Iptables, [v4(51), v6(0x51)])];
    for (node, (mode, addresses)) in lab.nodes().iter().zip(modes) {
        node.start_kube_proxy(mode);
        for address in addresses {
            node.add_address(address);
            let page = eventually_some("a page", || lab.client().fetch(address, 80));
            assert!(page.starts_with("n1 "), "{page}");
            lab.client().udp_traffic(address, 53).assert_nothing_lost();
        }
    }
}
