//! A node whose agent is gone keeps its addresses, until a peer fences its kernel and takes them.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];
const MORE: [IpAddr; 2] = [v4(51), v6(0x51)];
/// Longer than it takes for a Lease to go stale, and for a peer to act on that.
const STALE: f64 = 40.0;

#[scenario]
fn an_address_follows_its_pod_from_a_node_whose_agent_is_dead() {
    let lab = Lab::builder(2).flags(["--port-guard=off"]).start();
    let (old, new) = (lab.node(1), lab.node(2));
    let _backends = [old, new].map(|node| node.serve_udp_echo(8080));
    lab.nodes().iter().for_each(|node| node.start_kube_proxy(ProxyMode::Newest));
    let web = lab.service("web").dual_stack().external_ips(ADDRESSES).ports([("UDP", 80, 8080)]).local();
    web.apply().endpoints([Endpoint::ready(old)]);
    lab.eventually_only_on(old, ADDRESSES);
    lab.settle();
    eventually_served_by(&lab, old, ADDRESSES);

    old.agent().kill();
    web.endpoints([Endpoint::ready(new)]);

    within(Duration::from_secs(90), "the pod's new node takes over", || new.held() == ips(ADDRESSES));
    assert_eq!(old.held(), ips(ADDRESSES), "they should not have expired");
    eventually_served_by(&lab, new, ADDRESSES);
    ADDRESSES.into_iter().for_each(|address| drop(lab.client().udp_traffic(address, 80)));
    assert_silent(&lab, old, ADDRESSES);
    lab.client().eventually_reaches([old.ipv4(), old.ipv6()]);

    old.agent().start();
    lab.eventually_only_on(new, ADDRESSES);
    eventually_served_by(&lab, new, ADDRESSES);

    web.endpoints([Endpoint::ready(old)]);
    lab.eventually_only_on(old, ADDRESSES);
    eventually_served_by(&lab, old, ADDRESSES);
    ADDRESSES.into_iter().for_each(|address| drop(lab.client().udp_traffic(address, 80)));
}

#[scenario]
fn a_node_without_an_agent_loses_its_addresses_once_it_is_not_ready_or_deleted() {
    let lab = Lab::with_nodes(4);
    let [unready, deleted, cut_off, healthy] = [1, 2, 3, 4].map(|number| lab.node(number));
    let kept = [v4(52), v6(0x52)];
    lab.place(unready, "web", ADDRESSES);
    lab.place(deleted, "mail", MORE);
    lab.place(cut_off, "dns", kept);
    let recorder = lab.record();

    unready.agent().kill();
    deleted.agent().kill();
    cut_off.cut_from_api();
    pause(STALE);
    recorder.assert_nothing_moved();
    lab.client().eventually_reaches([ADDRESSES, MORE, kept].concat());

    cut_off.set_condition("Ready", false);
    unready.set_condition("Ready", false);
    deleted.unregister();

    healthy.eventually_holds([ADDRESSES, MORE].concat());
    for (old, addresses) in [(unready, ADDRESSES), (deleted, MORE)] {
        assert_eq!(old.held(), ips(addresses), "they should not have expired");
        eventually_served_by(&lab, healthy, addresses);
        assert_silent(&lab, old, addresses);
    }
    recorder.assert_untouched(kept);
    eventually_served_by(&lab, cut_off, kept);
}

#[scenario]
fn a_fence_silences_only_extips_addresses_and_only_while_they_have_no_agent() {
    let lab = Lab::builder(2).flags(["--resync=0"]).start();
    let (node, client) = (lab.node(1), lab.client());
    let own = [node.ipv4(), node.ipv6()];
    lab.place(node, "web", ADDRESSES);
    let send_fences = || lab.foreign_host().send_frames([ADDRESSES, own].concat().iter().map(|it| fence(node, *it)));

    println!("a running agent lifts it");
    send_fences();
    pause(0.1);
    eventually_served_by(&lab, node, ADDRESSES);

    println!("a deleted table is restored");
    node.sh("nft delete table arp extip-fence; nft delete table ip6 extip-fence");
    send_fences();
    eventually("the tables are back", || node.sh("nft list ruleset").matches("set fenced").count() == 2);
    lab.settle();
    // As an administrator saves and restores a firewall.
    node.sh("nft list ruleset > /run/saved; nft --check -f /run/saved");

    println!("without an agent it holds, but never for the node's own addresses");
    node.agent().kill();
    send_fences();
    assert!(ADDRESSES.iter().all(|address| !client.reaches(address)));
    client.eventually_reaches(own);

    println!("a reply to this node ends it, as when an agent that knows no fences asks who has the address");
    lab.foreign_host().send_frames(ADDRESSES.map(|address| reply(node, address)));
    client.eventually_reaches(ADDRESSES);
    send_fences();
    assert!(ADDRESSES.iter().all(|address| !client.reaches(address)));

    println!("an agent that starts lifts it");
    node.agent().flags(["--address-lifetime=10s"]).start();
    eventually_served_by(&lab, node, ADDRESSES);

    println!("it ends when the addresses would have expired");
    let more = lab.service("mail").dual_stack().external_ips(MORE);
    node.agent().kill();
    run(node.command(extip_binary()).arg("cleanup"), "");
    assert_eq!(node.sh("nft list tables"), "");
    node.agent().start();
    more.annotation("extip.io/preferred-nodes", node.name()).apply();
    lab.eventually_only_on(node, MORE);
    lab.settle();
    lab.nodes().iter().for_each(|node| node.agent().kill());
    lab.foreign_host().send_frames(MORE.map(|address| fence(node, address)));
    for address in MORE {
        node.remove_address(address);
        node.add_address(address);
    }
    assert!(MORE.iter().all(|address| !client.reaches(address)));
    client.eventually_reaches(MORE);
}

#[scenario]
fn a_kernel_that_refuses_the_arp_table_serves_with_one_warning() {
    let lab = Lab::builder(2).flags(["--resync=1s"]).without_agents().start();
    let node = lab.node(1);
    // No other program may touch a table that has an owner.
    let script = "{ echo 'add table arp extip-fence { flags owner; }'; sleep 600; } | nft -i";
    let _owner = Process::spawn("owner", node.command("sh").args(["-c", script]));
    eventually("the name is taken", || node.sh("nft list tables").contains("arp extip-fence"));
    lab.start_agents();

    lab.place(node, "web", ADDRESSES);
    lab.place(node, "mail", MORE);
    pause(5.0);

    eventually_served_by(&lab, node, ADDRESSES);
    assert_eq!(node.agent().lines_with(&["WARN", "fence"]).len(), 1);
    assert!(node.sh("nft list table ip6 extip-fence").contains("2001:db8::50"));
}

/// Starting from an empty neighbour cache.
#[track_caller]
fn eventually_served_by(lab: &Lab, node: &Node, addresses: [IpAddr; 2]) {
    for address in addresses {
        eventually(&format!("{node:?} answers for {address}"), || {
            lab.client().reaches(address) && lab.client().neighbour(address) == Some(node.mac())
        });
    }
}

/// The node neither replies for the addresses, nor names them as the source of its own requests.
#[track_caller]
fn assert_silent(lab: &Lab, node: &Node, addresses: [IpAddr; 2]) {
    let asker = lab.foreign_host();
    let others: Vec<&Host> = lab.nodes_except(node).into_iter().map(|other| &**other).collect();
    lab.partition(&[asker], &others);
    for address in addresses {
        assert!(!asker.reaches(address));
        node.forget_neighbours();
        let socket = node.enter(|| std::net::UdpSocket::bind((address, 0))).expect("a bound address");
        socket.send_to(b"hello", (if address.is_ipv4() { asker.ipv4() } else { asker.ipv6() }, 9)).expect("a route");
        pause(0.3);
        assert_ne!(asker.neighbour(address), Some(node.mac()), "{node:?} claims {address}");
    }
    lab.heal();
}

/// The frame that a peer would send.
fn fence(to: &Node, address: IpAddr) -> Vec<u8> {
    let to: Vec<u8> = to.mac().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let (from, tag) = ([2, 0, 0, 0, 0, 3], *b"xtip\x04\0\0\0\0\0\0\0\0\0");
    match address {
        IpAddr::V4(target) => {
            [&to[..], &from, &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1], &from, &[0; 10], &target.octets(), &tag].concat()
        }
        // The rule comes before the kernel's test of the checksum.
        IpAddr::V6(target) => {
            let (source, target) = (0xfe80_u128 << 112 | 3, target.octets());
            let header = [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, 48, 58, 255][..], &source.to_be_bytes(), &target].concat();
            [&to[..], &from, &header, &[135, 0, 0, 0, 0, 0, 0, 0], &target, &[1, 1], &from, &[253, 2], &tag].concat()
        }
    }
}

/// The same frame with the type and the sender of a reply.
fn reply(to: &Node, address: IpAddr) -> Vec<u8> {
    let mut frame = fence(to, address);
    if address.is_ipv4() {
        frame[21] = 2;
        frame.copy_within(38..42, 28);
    } else {
        frame[54] = 136;
        frame.copy_within(38..54, 22);
    }
    frame
}
