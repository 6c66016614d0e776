//! One Service, however large, delays no other. `--nocapture` shows the gaps.

use std::net::IpAddr;
use std::time::Instant;

use extip_lab::*;

const WEB: IpAddr = v4(50);
const SSH: u16 = 22;
/// The first port of each large Service. Their ports are all the even numbers from here on.
const FIRST: u16 = 10_000;

#[scenario]
fn a_failover_goes_on_beside_huge_services_and_what_is_past_a_limit_is_named() {
    let lab = Lab::with_nodes(3);
    let ports = [80, SSH, FIRST, last_port(5_000)];
    let _listeners = Vec::from_iter(lab.nodes().iter().flat_map(|node| ports.map(|port| node.serve_http(port))));
    lab.service("web").external_ips([WEB]).apply();
    fail_over(&lab, "nothing else", || {});

    let addresses = bulk_v4(256);
    let crowded = lab.service("crowded").local().external_ips(&addresses);
    crowded.apply();
    let slices = crowded.full_slices(lab.nodes(), 100);
    lab.api().create(&slices[0]);
    lab.eventually_serves(&addresses);
    fail_over(&lab, "10,000 endpoints", || lab.api().create_all(&slices[1..]));

    let terms = Vec::from_iter((0..30_000).map(|number| format!("!k{number}"))).join(",");
    let picky = crowded.clone().annotation("extip.io/node-selector", terms);
    fail_over(&lab, "a selector of 30,000 terms", || _ = picky.apply());
    assert_refused(&lab, &picky, "it has 30000 terms, and the limit is 64");
    lab.eventually_serves(&addresses);
    picky.delete();

    let addresses = bulk_v6(64);
    let wide = with_ports(lab.service("wide"), 5_000).external_ips(&addresses[..32]);
    fail_over(&lab, "32 addresses with 5,000 ports", || _ = lab.api().create(&wide.to_json()));
    for address in [addresses[0], addresses[31]] {
        assert_guarded(&lab, address, 5_000);
    }

    lab.api().patch(&wide.path(), &json!({ "spec": { "externalIPs": addresses } }));
    assert_refused(&lab, &wide, "limit of 262144 in all; the addresses are served unguarded");
    for address in [addresses[0], addresses[63]] {
        eventually("it is still served", || lab.client().fetch(address, last_port(5_000)).is_some());
    }
}

#[scenario]
fn a_restart_with_160_000_guarded_ports_keeps_them_and_serves_a_new_service() {
    let lab = Lab::with_nodes(1);
    let (node, addresses) = (lab.node(1), bulk_v4(16));
    let _listeners = [80, SSH, FIRST, last_port(10_000)].map(|port| node.serve_http(port));
    let wide = with_ports(lab.service("wide"), 10_000).external_ips(&addresses);
    lab.api().create(&wide.to_json());
    addresses.iter().for_each(|address| assert_guarded(&lab, *address, 10_000));

    node.agent().stop();
    lab.service("web").external_ips([WEB]).apply();
    let fewer = &wide.to_json()["spec"]["ports"].as_array().unwrap()[1..].to_vec();
    lab.api().patch(&wide.path(), &json!({ "spec": { "ports": fewer } }));
    let started = Instant::now();
    node.agent().spawn();
    eventually("/healthz answers", || node.agent().http_get("/healthz").is_some_and(|answer| answer.is_success()));
    println!("/healthz answered after {:?}", started.elapsed());
    eventually("the new Service is served", || lab.client().fetch(WEB, 80).is_some());
    println!("a new Service was served after {:?}", started.elapsed());

    eventually("the port that was removed meanwhile closes", || lab.client().fetch(addresses[15], FIRST).is_none());
    for address in addresses {
        eventually("the others stay open", || lab.client().fetch(address, last_port(10_000)).is_some());
    }
    assert_eq!(lab.client().fetch(WEB, SSH), None);
    assert_eq!(node.agent().lines_with(&["port guard"]), [""; 0]);
}

/// The holder of `WEB` vanishes as `input` reaches the agents.
fn fail_over(lab: &Lab, beside: &str, input: impl FnOnce()) {
    lab.settle();
    let (holder, traffic) = (lab.holder(WEB), lab.client().traffic(WEB));
    traffic.eventually_flows();
    input();
    holder.vanish();
    lab.holder_among(lab.nodes_except(holder), WEB);
    traffic.eventually_flows();
    println!("the gap beside {beside}: {:?}", traffic.stop().longest_gap);
    eventually("its client is served", || lab.client().fetch(WEB, 80).is_some());
    holder.reappear();
    lab.holder(WEB);
}

fn assert_refused(lab: &Lab, service: &Service, words: &str) {
    lab.node(1).agent().eventually_logs(&["WARN", words]);
    lab.eventually_warns(service, "Invalid", words);
    let name = format!("default/{}", service.to_json()["metadata"]["name"].as_str().unwrap());
    let explained = lab.extip(&["explain", &name]).stdout;
    assert!(Vec::from_iter(explained.split_whitespace()).join(" ").contains(words), "{explained}");
}

fn assert_guarded(lab: &Lab, address: IpAddr, ports: u16) {
    for port in [FIRST, last_port(ports)] {
        eventually(&format!("port {port} of {address} is open"), || lab.client().fetch(address, port).is_some());
    }
    assert_eq!(lab.client().fetch(address, SSH), None);
}

fn with_ports(service: Service, count: u16) -> Service {
    service.ports((FIRST..=last_port(count)).step_by(2).map(|port| ("TCP", port, port))).dual_stack()
}

fn last_port(count: u16) -> u16 {
    FIRST + 2 * (count - 1)
}
