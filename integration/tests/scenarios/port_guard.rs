//! Through a bound address, only its Services' ports and ICMP reach the host.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use extip_lab::*;
use socket2::{Domain, Protocol, Socket, Type};

const SSH: u16 = 22;
const BOTH: [IpAddr; 2] = [v4(50), v6(0x50)];
/// How long a packet that should be dropped is waited for. One that should pass is tried again.
const SILENCE: Duration = Duration::from_millis(300);

#[scenario]
fn only_a_services_ports_pass_beside_kube_proxy_in_nftables_mode() {
    only_a_services_ports_pass(ProxyMode::Nftables);
}

#[scenario]
fn only_a_services_ports_pass_beside_kube_proxy_in_iptables_mode() {
    only_a_services_ports_pass(ProxyMode::Iptables);
}

fn only_a_services_ports_pass(mode: ProxyMode) {
    let lab = Lab::with_nodes(1);
    let (node, client) = (lab.node(1), lab.client());
    let _listeners = [node.serve_http(8080), node.serve_http(SSH), node.serve_udp_echo(5353), node.serve_udp_echo(80)];
    let ports = [("TCP", 80, 8080), ("UDP", 53, 5353), ("SCTP", 3868, 13868)];
    let web = lab.service("web").dual_stack().ports(ports).external_ips(BOTH);
    web.apply().endpoints([Endpoint::ready(node)]);
    let other = lab.service("other").spec("type", "NodePort");
    other.apply().endpoints([Endpoint::ready(node)]);
    let node_port = other.get()["spec"]["ports"][0]["nodePort"].as_u64().unwrap() as u16;
    node.start_kube_proxy(mode);
    node.eventually_holds(BOTH);

    for (address, own) in BOTH.into_iter().zip([node.ipv4(), node.ipv6()]) {
        eventually("TCP reaches the backend", || client.fetch(address, 80).is_some());
        eventually("UDP reaches the backend", || echoes(client, address, 53, 10));
        eventually("so does a fragmented datagram", || echoes(client, address, 53, 4_000));
        eventually("SCTP reaches the backend", || sctp_arrival(client, node, address, 3868) == Some(13868));
        client.eventually_reaches([address]);
        eventually("the node itself gets through", || connects(node, address, 80) && connects(node, address, SSH));

        eventually("its own address is open", || connects(client, own, SSH) && echoes(client, own, 80, 10));
        eventually("to SCTP too", || sctp_arrival(client, node, own, 13868) == Some(13868));
        assert!(!connects(client, address, SSH) && !connects(client, address, 8080));
        assert!(!echoes(client, address, 80, 10) && !echoes(client, address, 5353, 4_000));
        assert_eq!(sctp_arrival(client, node, address, 13868), None);
    }
    eventually("a node port is open on the node's address", || connects(client, node.ipv4(), node_port));
    assert!(!connects(client, v4(50), node_port));

    web.ports([("TCP", 81, 8080)]).apply().endpoints([Endpoint::ready(node)]);
    for address in BOTH {
        eventually("the new port opens", || client.fetch(address, 81).is_some());
        eventually("the old one closes", || !echoes(client, address, 53, 10));
    }
    assert_eq!(node.agent().lines_with(&["port guard"]), [""; 0]);
}

#[scenario]
fn the_guard_has_no_gap_at_binding_or_across_restarts_and_is_restored_when_flushed() {
    let lab = Lab::builder(1).flags(["--resync", "0"]).start();
    let (node, client) = (lab.node(1), lab.client());
    let _listeners = [node.serve_udp_echo(53), node.serve_udp_echo(SSH)];
    // With the node's MAC known beforehand, the first packet after the binding is already there.
    BOTH.iter().for_each(|address| client.ip(&format!("neighbour add {address} lladdr {} dev eth0", node.mac())));
    let intruders = BOTH.map(|address| Intruder::start(client, address));

    lab.service("dns").dual_stack().ports([("UDP", 53, 53)]).external_ips(BOTH).apply();
    node.eventually_holds(BOTH);
    let users = BOTH.map(|address| client.udp_traffic(address, 53));
    node.agent().restart();
    node.agent().kill();
    lab.control_plane().stop();
    node.agent().spawn();
    pause(2.0);
    lab.control_plane().start();
    node.agent().restart();
    users.into_iter().for_each(Traffic::assert_nothing_lost);
    assert_eq!(intruders.map(Intruder::was_answered), [false; 2]);

    let intact = rules(node);
    for damage in [
        "flush ruleset",
        "flush table inet extip",
        "flush set inet extip guarded4",
        "add table inet extip { flags dormant; }",
        "insert rule inet extip guarded accept",
        "delete table inet extip; add table inet extip; add set inet extip open4 { type mark; }",
    ] {
        node.sh(&format!("nft '{damage}'"));
        eventually_eq(damage, intact.clone(), || rules(node));
    }
    assert!(BOTH.iter().all(|address| !echoes(client, *address, SSH, 10)));
    assert_eq!(node.agent().lines_with(&["restoring the port guard"]).len(), 1);
}

#[scenario]
fn the_guard_is_lifted_by_annotation_by_takeover_by_flag_and_by_cleanup() {
    let lab = Lab::with_nodes(1);
    let (node, client) = (lab.node(1), lab.client());
    let _sshd = node.serve_http(SSH);
    let is_open = |address| connects(client, address, SSH);
    node.sh("nft add table inet firewall");
    let web = || lab.service("web").external_ips([v4(50)]);
    web().apply();
    lab.service("rest").external_ips([v4(51), v4(52), node.ipv4()]).apply();
    node.eventually_holds([v4(50), v4(51), v4(52)]);
    eventually("the node's own address is open, though a Service names it", || is_open(node.ipv4()));
    assert!(!is_open(v4(50)) && !is_open(v4(51)));

    web().annotation("extip.io/port-guard", "off").apply();
    eventually("the annotation opens its address", || is_open(v4(50)));
    web().apply();
    eventually("its removal closes it", || !is_open(v4(50)));

    let git = lab.service("git").ports([("TCP", SSH, SSH)]).external_ips([v4(50)]);
    git.apply();
    eventually("a second Service adds its port", || is_open(v4(50)));
    git.delete();
    eventually("and takes it away", || !is_open(v4(50)));

    node.ip(&format!("address replace {} dev eth0", v4(51)));
    eventually("an address that the node took over is open", || is_open(v4(51)));

    node.agent().stop();
    assert!(!is_open(v4(52)));
    run(node.command(extip_binary()).arg("cleanup"), "");
    assert_eq!(node.sh("nft list tables").trim(), "table inet firewall");

    node.agent().start();
    node.eventually_holds([v4(50), v4(52)]);
    assert!(!is_open(v4(52)));
    node.agent().flags(["--port-guard=off"]).restart();
    eventually("the flag opens every address", || is_open(v4(52)));
    assert_eq!(node.sh("nft list tables inet").trim(), "table inet firewall");
}

#[scenario]
fn a_service_that_kube_proxy_skips_reaches_its_proxy_or_its_endpoint_and_no_daemon_of_the_node() {
    const LABEL: &str = "service.kubernetes.io/service-proxy-name";
    let lab = Lab::with_nodes(2);
    let (node, other, client) = (lab.node(1), lab.node(2), lab.client());
    let _daemons = [node.serve_http(SSH), other.serve_http(SSH), node.serve_udp_echo(53), node.serve_http(8080)];
    node.start_kube_proxy(ProxyMode::Newest);
    let git = lab.service("git").dual_stack().ports([("TCP", SSH, SSH), ("UDP", 53, 53)]).external_ips(BOTH);
    let git = git.label(LABEL, "other").annotation("extip.io/preferred-nodes", "n1");
    git.apply().endpoints([Endpoint::ready(other)]);
    node.eventually_holds(BOTH);
    client.eventually_reaches(BOTH);
    let is_closed = || BOTH.iter().all(|address| !connects(client, *address, SSH) && !echoes(client, *address, 53, 10));
    let is_served = || BOTH.iter().all(|address| client.fetch(address, SSH).is_some());
    assert!(is_closed(), "the node's own daemons answer");
    eventually("the node's own address is open", || connects(client, node.ipv4(), SSH));
    assert!(lab.extip(&["explain", "git"]).stdout.contains(&format!("{LABEL}=other")));

    let redirect = format!(
        "add table inet proxy; add chain inet proxy nat {{ type nat hook prerouting priority dstnat; }}; \
         add rule inet proxy nat ip daddr {} tcp dport 22 dnat ip to {}:8080; \
         add rule inet proxy nat ip6 daddr {} tcp dport 22 dnat ip6 to [{}]:8080",
        BOTH[0],
        node.ipv4(),
        BOTH[1],
        node.ipv6()
    );
    node.sh(&format!("nft '{redirect}'"));
    eventually("another proxy serves it by DNAT", is_served);
    node.sh("nft delete table inet proxy");

    // IPVS, which not every kernel has, takes its packets from the input hook at this priority.
    node.sh("nft 'add table inet ipvs; add chain inet ipvs input { type filter hook input priority 99; }'");
    node.sh("nft add rule inet ipvs input tcp dport 22 counter");
    assert!(is_closed());
    assert!(!node.sh("nft list table inet ipvs").contains("packets 0 "), "IPVS would see no packet");

    git.endpoints([Endpoint::ready(node)]);
    eventually("a hostNetwork endpoint serves it", is_served);
    let user = client.udp_traffic(BOTH[0], 53);
    node.agent().restart();
    pause(1.0);
    user.assert_nothing_lost();
    git.endpoints([Endpoint::unready(node)]);
    eventually("without it the port is closed again", is_closed);
}

#[scenario]
fn an_external_ip_of_a_family_that_its_service_lacks_reaches_no_daemon_of_the_node() {
    let lab = Lab::with_nodes(2);
    let (node, other, client) = (lab.node(1), lab.node(2), lab.client());
    let _daemons = [node.serve_http(SSH), other.serve_http(SSH)];
    node.start_kube_proxy(ProxyMode::Newest);
    let git = lab.service("git").ports([("TCP", SSH, SSH)]).external_ips(BOTH);
    let git = git.annotation("extip.io/preferred-nodes", "n1");
    git.apply().endpoints([Endpoint::ready(other)]);
    node.eventually_holds(BOTH);
    client.eventually_reaches(BOTH);
    eventually("kube-proxy serves the Service's own family", || client.fetch(v4(50), SSH).is_some());
    assert!(!connects(client, v6(0x50), SSH), "the node's own daemon answers");

    git.endpoints([Endpoint::ready(node)]);
    eventually("a hostNetwork endpoint serves the other", || client.fetch(v6(0x50), SSH).is_some());
}

#[scenario]
fn where_nftables_refuses_the_table_addresses_are_served_with_one_warning() {
    let lab = Lab::builder(1).without_agents().start();
    let (node, client) = (lab.node(1), lab.client());
    let _sshd = node.serve_http(SSH);
    // While its owner lives, the kernel refuses everyone else's requests about a table.
    let script =
        "{ echo 'add table inet extip { flags owner; }'; while [ ! -e \"$0\" ]; do sleep 0.1; done; } | nft -i";
    let _owner = Process::spawn("table-owner", node.command("sh").args(["-c", script]).arg(lab.path("release")));
    eventually("the table is taken", || rules(node).contains("owner"));

    lab.start_agents();
    for (name, address) in [("web", v4(50)), ("dns", v4(51))] {
        lab.service(name).external_ips([address]).apply();
        eventually("it is served, unguarded", || connects(client, address, SSH));
    }

    std::fs::write(lab.path("release"), "").unwrap();
    node.agent().eventually_logs(&["the port guard is in place"]);
    assert!(!connects(client, v4(50), SSH));
    assert_eq!(node.agent().lines_with(&["WARN", "port guard"]).len(), 1);
}

/// Knocks on a closed port many times a millisecond.
struct Intruder(UdpSocket, Worker);

impl Intruder {
    fn start(client: &Host, address: IpAddr) -> Self {
        let socket = client.enter(|| UdpSocket::bind(("::", 0))).unwrap();
        let sender = socket.try_clone().unwrap();
        let knock = move || {
            let _ = sender.send_to(b"knock", (address, SSH));
            std::thread::sleep(Duration::from_micros(100));
        };
        Self(socket, Worker::repeat(knock))
    }

    fn was_answered(self) -> bool {
        drop(self.1);
        self.0.set_read_timeout(Some(SILENCE)).unwrap();
        self.0.recv(&mut [0; 16]).is_ok()
    }
}

fn rules(node: &Host) -> String {
    let mut lines: Vec<_> = node.sh("nft --stateless list ruleset inet").lines().map(str::to_owned).collect();
    lines.sort();
    lines.join("\n")
}

fn connects(from: &Host, address: IpAddr, port: u16) -> bool {
    from.enter(|| TcpStream::connect_timeout(&SocketAddr::new(address, port), SILENCE)).is_ok()
}

/// Takes an answer from any address: a wildcard listener replies from the node's own.
fn echoes(client: &Host, address: IpAddr, port: u16, bytes: usize) -> bool {
    let socket = client.enter(|| UdpSocket::bind(("::", 0))).unwrap();
    socket.set_read_timeout(Some(SILENCE)).unwrap();
    socket.send_to(&vec![7; bytes], (address, port)).is_ok() && socket.recv(&mut [0; 16]).is_ok()
}

/// The port at which an SCTP INIT is delivered on the node. Raw sockets work on kernels without SCTP.
fn sctp_arrival(client: &Host, node: &Host, address: IpAddr, port: u16) -> Option<u16> {
    let destination = SocketAddr::new(address, 0);
    let raw = || Socket::new(Domain::for_address(destination), Type::RAW, Some(Protocol::SCTP)).unwrap();
    let (sender, mut receiver) = (client.enter(raw), node.enter(raw));
    receiver.set_read_timeout(Some(SILENCE)).unwrap();
    let source = fastrand::u16(32_768..).to_be_bytes();
    let init = [1, 0, 0, 20, 0, 0, 0, 1, 0, 0, 16, 0, 0, 1, 0, 1, 0, 0, 0, 1];
    let mut packet = [&source[..], &port.to_be_bytes(), &[0; 8], &init].concat();
    let checksum = crc32c(&packet);
    packet[8..12].copy_from_slice(&checksum.to_le_bytes());
    sender.send_to(&packet, &destination.into()).unwrap();

    let (mut received, sent) = ([0; 128], Instant::now());
    while sent.elapsed() < SILENCE {
        let length = receiver.read(&mut received).ok()?;
        if let Some(sctp) = received[..length].last_chunk::<32>().filter(|sctp| sctp.ends_with(&init)) {
            return Some(u16::from_be_bytes([sctp[2], sctp[3]]));
        }
    }
    None
}

/// Connection tracking ignores a packet with a wrong checksum, and kube-proxy then cannot rewrite it.
fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    !bytes.iter().fold(u32::MAX, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}
