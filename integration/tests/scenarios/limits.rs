//! Input past the stated limits. That on a node's addresses is too large for a lab, and has a unit test.

use extip_lab::*;

const ADDRESSES_PER_SERVICE: usize = 256;
const RANGES_PER_POOL: u16 = 1_024;

#[scenario]
fn what_exceeds_a_limit_is_refused_by_name_and_all_else_is_served() {
    let lab = Lab::builder(1).without_agents().start();
    lab.define_pools();
    lab.start_agents();

    let ranges = |count| Vec::from_iter((0..count).map(|number| v6(0x2000 + 2 * number)));
    let refusal = lab.api().try_apply(&address_pool("vast", json!({ "addresses": ranges(RANGES_PER_POOL + 1) })));
    assert_eq!(refusal.status, 422);
    assert!(refusal.body.contains("spec.addresses") && refusal.body.contains("at most 1024"), "{}", refusal.body);
    lab.pool("largest", json!({ "addresses": ranges(RANGES_PER_POOL) }));

    let listed = bulk_v4(ADDRESSES_PER_SERVICE + 20);
    let long = lab.service("long").external_ips(&listed);
    let balancer = |name, addresses: &[_]| {
        let request = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(",");
        let service = lab.service(name).load_balancer().spec("ipFamilies", json!(["IPv6"]));
        service.annotation("extip.io/addresses", request)
    };
    let greedy = balancer("greedy", &ranges(ADDRESSES_PER_SERVICE as u16 + 1));
    let last = v6(0x2000 + 2 * (RANGES_PER_POOL - 1));
    let modest = balancer("modest", &[last]);
    for service in [&long, &greedy, &modest, &lab.service("web").external_ips([v4(50)])] {
        service.apply();
    }

    let words = format!("more than 256 external IPs; those from {} on are not served", listed[ADDRESSES_PER_SERVICE]);
    lab.node(1).agent().eventually_logs(&["WARN", "default/long", &words]);
    lab.eventually_warns(&long, "Invalid", &words);
    eventually("the greedy Service is told why it waits", || {
        greedy.assignment()["message"].as_str().is_some_and(|message| message.contains("more than 256 addresses"))
    });
    modest.eventually_gets([last]);
    assert!(greedy.ingress().is_empty());
    lab.node(1).eventually_holds(listed[..ADDRESSES_PER_SERVICE].iter().chain(&[v4(50), last]));
    lab.client().eventually_reaches([v4(50), last, listed[ADDRESSES_PER_SERVICE - 1]]);
}
