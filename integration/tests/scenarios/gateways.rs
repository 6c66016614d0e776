//! A pool on a second link, where the nodes have no address and no route, with clients behind its router.

use extip_lab::*;

#[scenario]
fn replies_leave_by_the_pools_gateway_beside_kube_proxy_in_nftables_mode() {
    replies_leave_by_the_pools_gateway(ProxyMode::Newest);
}

#[scenario]
fn replies_leave_by_the_pools_gateway_beside_kube_proxy_in_iptables_mode() {
    replies_leave_by_the_pools_gateway(ProxyMode::Iptables);
}

fn replies_leave_by_the_pools_gateway(mode: ProxyMode) {
    let lab = Lab::builder(3).second_link().without_agents().start();
    let (n1, n2, backend) = (lab.node(1), lab.node(2), lab.node(3));
    let (router, remote) = (lab.client(), lab.foreign_host());
    put_behind(remote, router);
    for node in [n1, n2] {
        node.ip("route del 203.0.113.0/24\nroute del 2001:db8:1::/64");
        node.sysctl("ipv4/conf/all/rp_filter", 1);
    }
    n2.sysctl("ipv4/conf/all/src_valid_mark", 1);
    lab.define_pools();
    let ranges = ["203.0.113.2-203.0.113.3", "2001:db8:1::2-2001:db8:1::3"];
    let gateways = ["203.0.113.2/24", "2001:db8:1::2/64"];
    lab.pool("vlan", json!({ "addresses": ranges, "interfaces": ["vlan0"], "gateways": gateways }));
    let addresses = [ip("203.0.113.3"), ip("2001:db8:1::3")];
    let _servers = lab.nodes().iter().map(|node| node.serve_http(8080)).collect::<Vec<_>>();
    let web = lab.service("web").load_balancer().dual_stack().annotation("extip.io/preferred-nodes", "n1");
    web.apply().endpoints([Endpoint::ready(backend)]);
    let untouched = routing(n1);
    for node in [n1, n2] {
        node.start_kube_proxy(mode);
        node.agent().start();
    }
    let all_get = |name: &str| {
        for (client, address) in [router, remote].into_iter().flat_map(|client| addresses.map(|to| (client, to))) {
            let what = format!("{} gets the page of {name} at {address}", client.name());
            eventually(&what, || client.fetch(address, 80).is_some_and(|page| page.starts_with(name)));
        }
    };

    web.eventually_gets(addresses);
    lab.eventually_only_on(n1, addresses);
    all_get("n3");
    // A backend on the holder itself, as a hostNetwork pod is.
    web.endpoints([Endpoint::ready(n1)]);
    all_get("n1");
    web.endpoints([Endpoint::ready(backend)]);
    all_get("n3");

    // A request that came in on another link is answered there, and so is the node's own traffic.
    backend.ip(&format!("route replace {} via {}", addresses[0], n1.ipv4()));
    eventually("a request over eth0 is answered", || backend.fetch(addresses[0], 80).is_some());
    assert!(n1.sh("ip route get 203.0.113.2").contains("dev eth0"));

    let intact = routing(n1);
    let traffic = addresses.map(|address| remote.traffic(address));
    n1.agent().restart();
    lab.settle();
    traffic.into_iter().for_each(Traffic::assert_nothing_lost);
    for damage in [
        "ip rule del priority 231; ip -6 rule del priority 231",
        "ip route flush table 231001; ip -6 route flush table 231001",
        "nft flush set ip extip-gateways gateway1; nft delete table ip6 extip-gateways",
        "ip address del 203.0.113.3/32 dev vlan0",
    ] {
        n1.sh(damage);
        eventually_eq(damage, intact.clone(), || routing(n1));
    }
    all_get("n3");

    n1.vanish();
    n2.eventually_holds(addresses);
    all_get("n3");
    assert_eq!(n2.agent().lines_with(&["may be cut off"]), [""; 0]);

    n1.agent().stop();
    run(n1.command(extip_binary()).arg("cleanup"), "");
    assert_eq!(routing(n1), untouched);
    web.delete();
    eventually_eq("what is left on n2", untouched, || routing(n2));
}

/// Moves `remote` off the served link, to a subnet that only `router` reaches.
fn put_behind(remote: &Host, router: &Host) {
    router.sysctl("ipv4/conf/all/forwarding", 1);
    router.sysctl("ipv6/conf/all/forwarding", 1);
    // A router drops what comes back on the wrong link.
    router.ip("link set eth0 down");
    router.ip(&format!(
        "link add wan up type veth peer name wan netns {}\n\
         address add 198.19.0.1/24 dev wan\naddress add 2001:db8:2::1/64 dev wan nodad",
        remote.name()
    ));
    remote.ip("link set eth0 down\nlink set wan up\n\
         address add 198.19.0.2/24 dev wan\naddress add 2001:db8:2::2/64 dev wan nodad\n\
         route add default via 198.19.0.1\nroute add default via 2001:db8:2::1");
}

/// A node's rules, its routes outside the main and local tables, and our marking tables.
fn routing(node: &Node) -> String {
    node.sh("ip rule; ip -6 rule; ip route show table all | grep 'table 2' || true; \
         nft list table ip extip-gateways 2>/dev/null || true; nft list table ip6 extip-gateways 2>/dev/null || true")
}
