//! Other programs on the node that have a Service's address too.

use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use extip_lab::*;

use crate::serving::*;

#[scenario]
fn a_service_proxys_copy_on_a_dummy_link_is_neither_a_conflict_nor_removed() {
    two_nodes().run_on_stock_kernel(|lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        let (early, late) = (BOTH, [v4(51), v6(0x51)]);
        let all = [early, late].concat();
        let copy = |[ipv4, ipv6]: [IpAddr; 2]| {
            let commands =
                format!("address add {ipv4} dev kube-dummy-if scope link\naddress add {ipv6} dev kube-dummy-if nodad");
            lab.nodes().iter().for_each(|node| node.ip(&commands));
        };
        for node in lab.nodes() {
            node.sysctl("ipv4/conf/all/arp_ignore", 1);
            node.sysctl("ipv4/conf/all/arp_announce", 2);
            node.ip("link add kube-dummy-if up type dummy");
        }
        copy(early);
        start_agents(lab);

        lab.place(n1, "web", &all);
        let recorder = lab.record();
        copy(late);
        lab.settle();

        assert_serves(lab, n1, "eth0", &all);
        recorder.assert_nothing_moved();
        assert_fails_over(lab, n2, &[("eth0", &all)], || n1.vanish());
        n1.reappear();
        lab.service("web").delete();
        for node in lab.nodes() {
            node.eventually_holds_nothing();
            assert!(all.iter().all(|address| has_on(node, "kube-dummy-if", *address)), "{node:?} lost a copy");
        }
    });
}

#[scenario]
fn kube_proxy_in_ipvs_mode_serves_across_a_failover() {
    two_nodes().run_on_stock_kernel(|lab| {
        let (n1, n2) = (lab.node(1), lab.node(2));
        run(Command::new("modprobe").args(["--all", "ip_vs", "ip_vs_rr", "nf_conntrack"]), "");
        let _backend = n2.serve_http(8080);
        let web = lab.service("web").dual_stack().external_ips(BOTH);
        web.clone().annotation("extip.io/preferred-nodes", "n1").apply().endpoints([Endpoint::ready(n2)]);
        lab.nodes().iter().for_each(|node| node.start_kube_proxy(ProxyMode::Ipvs));
        within(Duration::from_secs(600), "kube-proxy has a copy of each address on each node", || {
            lab.nodes().iter().all(|node| BOTH.iter().all(|address| has_on(node, "kube-ipvs0", *address)))
        });
        // In this mode kube-proxy rejects echo requests to a Service's address, so the client speaks HTTP.
        let client = lab.client();
        let assert_served_by = |node: &Node| {
            for address in BOTH {
                within(Duration::from_secs(180), &format!("the backend answers at {address}"), || {
                    client.fetch(address, 80).is_some_and(|page| page.starts_with("n2 "))
                });
                assert_eq!(client.neighbour(address), Some(node.mac()), "who answers for {address}");
            }
        };
        for address in BOTH {
            assert_eq!((client.fetch(address, 80), client.neighbour(address)), (None, None), "a copy answers");
        }

        start_agents(lab);
        lab.eventually_only_on(n1, BOTH);
        lab.settle();
        assert_served_by(n1);

        eventually("the client's cache is warm", || BOTH.iter().all(|to| client.http_get(to, 80, "/").is_some()));
        n1.vanish();
        n2.eventually_holds(BOTH);
        eventually("n2 has announced both", || BOTH.iter().all(|address| client.neighbour(address) == Some(n2.mac())));
        assert_served_by(n2);
    });
}

/// On this kernel, a replace leaves an IPv4 address's `IFA_PROTO` as it was.
#[scenario]
fn an_address_that_another_program_replaces_is_never_renewed_or_removed() {
    two_nodes().flags(["--address-lifetime=20s"]).run_on_stock_kernel(|lab| {
        let node = lab.node(1);
        let (permanent, leased, ours) = (BOTH, [v4(51), v6(0x51)], v4(52));
        let replaced = [permanent, leased].concat();
        start_agents(lab);
        lab.place(node, "web", replaced.iter().chain([&ours]));
        let recorder = lab.record();

        // Frozen, so that no renewal is under way: the kernel cannot make one conditional on the mark.
        node.agent().freeze();
        let commands = [
            permanent.map(|address| format!("address replace {address} dev eth0\n")),
            leased.map(|address| format!("address replace {address} dev eth0 valid_lft 9000 preferred_lft 9000\n")),
        ];
        node.ip(&commands.concat().concat());
        node.agent().thaw();

        let assert_left_alone = |when: &str| {
            for address in &replaced {
                let found = node.address(address).unwrap_or_else(|| panic!("{address} was removed {when}"));
                let lifetime_kept = found.valid_for.map_or(permanent.contains(address), |seconds| seconds > 7000);
                assert!(lifetime_kept && !found.is_deprecated(), "{address} was renewed {when}: {found:?}");
            }
            lab.client().eventually_reaches(&replaced);
        };
        assert_eq!(node.address(v4(50)).map(|found| found.protocol), Some(MARK), "this kernel wipes IFA_PROTO");
        pause(25.0);
        assert_left_alone("while its Service lived");
        lab.client().eventually_reaches([ours]);

        node.agent().restart();
        lab.settle();
        assert_left_alone("by a restart");

        lab.service("web").delete();
        eventually("our own address is gone", || lab.holders(ours).is_empty());
        assert_left_alone("with its Service");

        node.agent().stop();
        run(node.command(extip_binary()).arg("cleanup"), "");
        assert_left_alone("by cleanup");
        recorder.assert_untouched(&replaced);
    });
}

fn has_on(node: &Node, link: &str, address: IpAddr) -> bool {
    node.addresses().iter().any(|found| found.ip == address && found.interface == link)
}
