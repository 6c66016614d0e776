//! A foreign host that answers too late for a probe keeps its address.

use std::time::Duration;

use extip_lab::*;

use crate::pools::with_pool;

const DELAY: Duration = Duration::from_millis(300);

#[scenario]
fn a_slow_host_keeps_its_addresses_and_only_one_that_was_just_picked_is_replaced() {
    let lab = with_pool(2, &["198.51.100.60-198.51.100.69"]);
    let (external, picked, named, established) = (v4(50), v4(61), v4(69), v4(60));
    let (host, mac) = (lab.foreign_host(), lab.foreign_host().mac());
    let old = lab.service("old").load_balancer().local();
    old.apply().endpoints([Endpoint::ready(lab.node(1))]);
    old.eventually_gets([established]);
    lab.eventually_serves([established]);
    let _slow = host.answer_arp_late(&[external, picked, named], DELAY);

    let web = lab.service("web").load_balancer();
    web.apply().eventually_gets([v4(62)]);
    lab.client().eventually_reaches([v4(62)]);
    lab.eventually_warns(&web, "AddressReplaced", &format!("{mac} already answers for {picked}"));

    let by_name = lab.service("by-name").load_balancer().spec("loadBalancerIP", named.to_string());
    let by_hand = lab.service("by-hand").external_ips([external]);
    lab.eventually_warns(by_name.apply(), "InUse", &mac);
    lab.eventually_warns(by_hand.apply(), "InUse", &mac);
    throughout(Duration::from_secs(20), "no node has the slow host's addresses", || {
        [external, picked, named].iter().all(|address| lab.holders(address).is_empty())
    });
    assert_eq!(by_name.ingress(), ips([named]));

    // A host takes an address that has been in service, while no node holds it.
    old.endpoints([]);
    eventually("the address is released", || lab.holders(established).is_empty());
    host.add_address(established);
    old.endpoints([Endpoint::ready(lab.node(1))]);
    lab.eventually_warns(&old, "InUse", &mac);
    throughout(Duration::from_secs(3), "the Service keeps its address", || old.ingress() == ips([established]));
}
