//! With the real programs that carry the traffic: kube-proxy, and BIRD.

use extip_lab::*;

#[scenario]
fn a_client_fetches_a_page_through_kube_proxy_from_a_node_that_has_one() {
    let addresses: Vec<_> = (50..56).map(v4).chain((0x50..0x56).map(v6)).collect();
    let lab = Lab::builder(2).without_agents().start();
    let (with_proxy, without_proxy) = (lab.node(1), lab.node(2));
    let _backend = without_proxy.serve_http(8080);
    with_proxy.start_kube_proxy(ProxyMode::Newest);
    lab.start_agents();
    lab.settle();
    assert_eq!(lab.client().fetch(addresses[0], 80), None);

    lab.service("web").dual_stack().external_ips(&addresses).apply().endpoints([Endpoint::ready(without_proxy)]);

    lab.eventually_only_on(with_proxy, &addresses);
    for address in addresses {
        let page = eventually_some("a page", || lab.client().fetch(address, 80));
        assert!(page.starts_with("n2 "), "{page}");
    }
}

#[scenario]
fn bird_exports_an_address_on_lo_from_every_node() {
    let address = ip("203.0.113.7");
    let lab = Lab::builder(2).flags(["--iface=lo"]).without_agents().start();
    let only_services = lab.api().user("services-only", &[rule("", &["services"], &["list", "watch"])]);
    let router = lab.gateway();
    let mut birds = Vec::new();
    let mut routers_part = "protocol kernel { ipv4 { export all; }; merge paths; }".to_owned();
    for node in lab.nodes() {
        let exporter = "protocol direct { ipv4; interface \"lo\"; }".to_owned() + &session(node, router);
        birds.push(bird(&lab, node, &exporter));
        routers_part += &session(router, node);
        node.agent().kubeconfig(only_services.clone()).start();
    }
    birds.push(bird(&lab, router, &routers_part));
    let paths = || router.sh(&format!("ip route show {address}")).matches("via").count();

    lab.service("web").external_ips([address]).apply();

    eventually_eq("the router's paths", 2, paths);
    router.eventually_reaches([address]);
    for node in lab.nodes() {
        let bound = node.address(address).unwrap();
        assert_eq!((bound.interface.as_str(), bound.valid_for), ("lo", None));
        node.agent().eventually_logs(&["WARN", "nodes"]);
    }
    lab.service("web").delete();
    eventually_eq("the router's paths", 0, paths);
}

fn bird(lab: &Lab, host: &Host, protocols: &str) -> Process {
    let name = format!("bird-{}", host.name());
    let config = format!("log stderr all; router id {}; protocol device {{}} {protocols}", host.ipv4());
    std::fs::write(lab.path(&name), config).unwrap();
    let mut bird = host.command("bird");
    Process::spawn(&name, bird.current_dir(LAB_DIRECTORY).args(["-f", "-c", &name, "-s", &format!("{name}.ctl")]))
}

fn session(local: &Host, neighbour: &Host) -> String {
    let number = |host: &Host| if host.name() == "gateway" { 64512 } else { 64513 };
    format!(
        "protocol bgp {{ local as {}; neighbor {} as {}; connect delay time 1; connect retry time 1;
            ipv4 {{ import all; export where source = RTS_DEVICE; }}; }}",
        number(local),
        neighbour.ipv4(),
        number(neighbour),
    )
}
