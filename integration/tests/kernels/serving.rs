//! What the scenarios on Debian's kernel share: their lab, and the checks that a client is served.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::*;

/// An emulated processor stalls for longer than the default allows.
pub const FAILOVER_TIME: &str = "--failover-time=2s";
pub const BOTH: [IpAddr; 2] = [v4(50), v6(0x50)];

/// The scenario starts the agents, once it has made their links.
pub fn two_nodes() -> LabBuilder {
    Lab::builder(2).flags([FAILOVER_TIME]).without_agents()
}

/// As `Lab::start_agents`, with the time that an emulated processor needs on a busy machine.
#[track_caller]
pub fn start_agents(lab: &Lab) {
    lab.nodes().iter().for_each(|node| node.agent().spawn());
    for node in lab.nodes() {
        let mut last = String::new();
        within(Duration::from_secs(180), &format!("the agent of {node:?} is ready"), || {
            assert!(node.agent().is_running(), "the agent of {node:?} exited");
            let Some(response) = node.agent().http_get("/readyz") else { return false };
            if response.body != last {
                println!("{node:?}: {}", response.body.trim_end());
                last.clone_from(&response.body);
            }
            response.is_success()
        });
    }
}

/// The node has bound each address on this link alone, and a client with a cold cache finds it there.
#[track_caller]
pub fn assert_serves(lab: &Lab, node: &Node, link: &str, addresses: &[IpAddr]) {
    for address in addresses {
        eventually_eq(&format!("where {node:?} has bound {address}"), vec![link.to_owned()], || {
            let bound = node.addresses().into_iter().filter(|found| found.ip == *address && found.is_ours());
            bound.map(|found| found.interface).collect()
        });
    }
    for address in addresses {
        lab.client().eventually_reaches([address]);
        assert_eq!(lab.client().neighbour(address), Some(mac_of(node, link)), "who answers for {address}");
    }
}

/// After the fault, the heir serves each link's addresses, also to a client that still knows the last holder's MAC.
#[track_caller]
pub fn assert_fails_over(lab: &Lab, heir: &Node, links: &[(&str, &[IpAddr])], fault: impl FnOnce()) {
    let (client, all) = (lab.client(), ips(links.iter().flat_map(|(_, addresses)| *addresses)));
    eventually("the client's cache is warm", || client.answering(&all, Duration::from_secs(2)) == all);
    assert!(heir.held().is_disjoint(&all), "{heir:?} took an address before the fault");

    fault();

    // The client sends nothing meanwhile, so it takes an announcement on the right link to correct its cache.
    for (link, addresses) in links {
        let mac = Some(mac_of(heir, link));
        for address in *addresses {
            eventually_eq(&format!("the client's MAC for {address}"), mac.clone(), || client.neighbour(address));
        }
    }
    links.iter().for_each(|(link, addresses)| assert_serves(lab, heir, link, addresses));
}

fn mac_of(host: &Host, link: &str) -> String {
    let links: Value = serde_json::from_str(&host.sh(&format!("ip -json link show {link}"))).expect("JSON from ip");
    links[0]["address"].as_str().expect("a MAC").to_owned()
}
