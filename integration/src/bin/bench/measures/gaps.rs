//! extip's gap for each fault, in both families. No kube-proxy runs, so only a bound address answers.

use std::net::IpAddr;
use std::time::Instant;

use extip_lab::{Endpoint, Lab, Node, Receiver, ip, pause, v4, v6};

use crate::contenders::everything_on;
use crate::instruments::priority::urgently;
use crate::session::{Session, milliseconds};

pub const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];
pub const FAMILIES: [&str; 2] = ["IPv4", "IPv6"];

pub fn of_three(session: &Session) {
    let lab = Lab::with_nodes(3);
    let [n1, n2] = [lab.node(1), lab.node(2)];
    session.begin();

    repeat(session, &lab, "gap-vanish", ADDRESSES, &[n1], || n1.vanish());
    repeat(session, &lab, "gap-carrier", ADDRESSES, &[n1], || n1.lose_carrier());
    repeat(session, &lab, "gap-outage", ADDRESSES, &[n1], || {
        lab.control_plane().freeze();
        pause(1.0);
        n1.vanish();
    });
    repeat(session, &lab, "gap-two-of-three", ADDRESSES, &[n1, n2], || [n1, n2].into_iter().for_each(Node::vanish));
    repeat(session, &lab, "gap-drain", ADDRESSES, &[n1], || drain(n1));
    session.attempt("heal", || (0..session.runs).for_each(|_| heal(session, &lab)));
    session.attempt("gap-endpoint", || last_endpoint_leaves(session, &lab));
}

pub fn of_two(session: &Session) {
    let lab = Lab::with_nodes(2);
    let n1 = lab.node(1);
    session.begin();

    repeat(session, &lab, "gap-pair", ADDRESSES, &[n1], || n1.vanish());
    lab.gateway().detach();
    repeat(session, &lab, "gap-pair-alone", ADDRESSES, &[n1], || n1.vanish());
}

/// Three nodes, on a link where only the client has an address.
pub fn without_addresses(session: &Session) {
    let lab = Lab::builder(3).second_link().flags(["--iface=vlan0"]).start();
    let addresses = [ip("203.0.113.50"), ip("2001:db8:1::50")];
    session.begin();

    repeat(session, &lab, "gap-vlan", addresses, &[lab.node(1)], || lab.node(1).vanish());
}

/// With annotations, and webhooks for every Service, beside what is always on.
pub fn with_everything_on(session: &Session) {
    let lab = Lab::builder(3).without_agents().start();
    let (n1, receiver) = (lab.node(1), Receiver::http());
    for node in lab.nodes() {
        node.agent().flags(everything_on(&receiver));
    }
    lab.start_agents();
    session.begin();

    repeat(session, &lab, "gap-everything", ADDRESSES, &[n1], || n1.vanish());
    repeat(session, &lab, "drain-everything", ADDRESSES, &[n1], || drain(n1));
    assert!(!receiver.requests().is_empty(), "no webhook arrived");
}

fn drain(node: &Node) {
    node.annotate("extip.io/drain", "true");
    node.eventually_holds_nothing();
}

/// In each run the first victim holds the addresses, `fault` happens, and all is repaired.
pub fn repeat(session: &Session, lab: &Lab, figure: &str, addresses: [IpAddr; 2], victims: &[&Node], fault: impl Fn()) {
    session.attempt(figure, || {
        for _ in 0..session.runs {
            repair(lab);
            lab.place(victims[0], "web", addresses);
            record_gaps(session, lab, figure, addresses, victims, &fault);
        }
    });
    repair(lab);
}

pub fn record_gaps(
    session: &Session,
    lab: &Lab,
    figure: &str,
    addresses: [IpAddr; 2],
    victims: &[&Node],
    fault: impl FnOnce(),
) {
    lab.client().forget_neighbours();
    let streams = urgently(|| addresses.map(|address| lab.client().traffic(address)));
    // So that the fault falls anywhere between two heartbeats.
    pause(0.1 + fastrand::f64() / 2.0);
    fault();
    // Reading the kernels would compete with the failover for the processor.
    pause(0.5);
    for ((family, address), stream) in FAMILIES.into_iter().zip(addresses).zip(streams) {
        lab.holder_among(lab.nodes().iter().filter(|node| !victims.contains(node)), address);
        stream.eventually_flows();
        session.record_for(figure, family, milliseconds(stream.stop().longest_gap));
    }
}

pub fn repair(lab: &Lab) {
    lab.control_plane().thaw();
    lab.heal();
    for node in lab.nodes() {
        node.reappear();
        node.regain_carrier();
        // A link that went down may have lost its IPv6 address.
        node.configure_served_link();
        node.annotate("extip.io/drain", None);
        if node.agent().is_running() {
            node.agent().thaw();
        }
    }
    lab.start_agents();
}

/// The client stays with the old holder, and hears of the takeover only when the partition heals.
fn heal(session: &Session, lab: &Lab) {
    let old = lab.node(1);
    repair(lab);
    lab.place(old, "web", ADDRESSES);
    lab.client().eventually_reaches(ADDRESSES);
    lab.partition(&[old, lab.client()], &[lab.node(2), lab.node(3), lab.gateway()]);
    let successors = ADDRESSES.map(|address| lab.holder_among(lab.nodes_except(old), address));
    pause(3.0 + fastrand::f64());

    let start = Instant::now();
    lab.heal();
    for ((family, address), successor) in FAMILIES.into_iter().zip(ADDRESSES).zip(successors) {
        extip_lab::eventually("the successor alone holds it, and the client knows", || {
            lab.holders(address) == [successor] && lab.client().neighbour(address) == Some(successor.mac())
        });
        session.record_for("heal", family, milliseconds(start.elapsed()));
    }
}

fn last_endpoint_leaves(session: &Session, lab: &Lab) {
    repair(lab);
    let addresses = [v4(51), v6(0x51)];
    let service = lab.service("local").dual_stack().external_ips(addresses).local();
    service.apply().endpoints([Endpoint::ready(lab.node(1))]);
    for run in 0..session.runs {
        let [from, to] = [run, run + 1].map(|turn| lab.node(1 + turn % 3));
        lab.eventually_only_on(from, addresses);
        lab.settle();
        record_gaps(session, lab, "gap-endpoint", addresses, &[from], || {
            // As when a pod is replaced: the new one is ready before the old one goes.
            service.endpoints([from, to].map(Endpoint::ready));
            service.endpoints([Endpoint::ready(to)]);
            lab.eventually_only_on(to, addresses);
        });
    }
}
