//! A machine on the link sends a flood of ARP, NDP and echo, each frame from a new MAC.

use std::net::{IpAddr, Ipv6Addr};

use extip_lab::*;
use fastrand::Rng;

/// Of each of two floods, which last about three seconds.
const FRAMES: usize = 24_000;
const BURST: usize = 80;
/// What marks extip's own echoes, so that these get past its socket filter.
const ECHO_ID: [u8; 2] = [0xe7, 0x1b];

#[scenario]
fn a_flood_grows_no_memory_fills_no_log_and_moves_nothing() {
    let lab = Lab::with_nodes(3);
    let ours = Vec::from_iter((50..56).map(v4).chain((0x50..0x56).map(v6)));
    lab.service("web").external_ips(&ours).apply();
    lab.eventually_serves(&ours);
    lab.client().eventually_reaches(&ours);
    lab.settle();
    let agents = || lab.nodes().iter().map(Node::agent);
    let memory = || Vec::from_iter(agents().map(|agent| agent.with_process(|process| process.memory("RssAnon"))));
    let lines = || agents().map(|agent| agent.log().lines().count()).sum::<usize>();
    let (recorder, quiet_lines, mut rng) = (lab.record(), lines(), Rng::with_seed(1));

    // The first lets buffers reach their size.
    flood(&lab, &ours, &mut rng);
    let before = memory();
    flood(&lab, &ours, &mut rng);

    let after = memory();
    assert!(before.iter().zip(&after).all(|(before, after)| *after < before + 256), "{before:?} KiB, then {after:?}");
    for address in &ours {
        let holder = lab.holder(address);
        assert_eq!(holder.agent().lines_about(address).iter().filter(|line| line.contains("WARN")).count(), 1);
        eventually_eq("the client's cache", Some(holder.mac()), || lab.client().neighbour(address));
    }
    assert!(lines() - quiet_lines <= 2 * ours.len(), "{} lines", lines() - quiet_lines);
    recorder.assert_nothing_moved();
}

fn flood(lab: &Lab, ours: &[IpAddr], rng: &mut Rng) {
    let frames = Vec::from_iter((0..FRAMES).map(|_| frame(lab, ours, rng)));
    let paced = frames.chunks(BURST).inspect(|_| pause(0.01)).flatten();
    lab.foreign_host().send_frames(paced);
}

fn frame(lab: &Lab, ours: &[IpAddr], rng: &mut Rng) -> Vec<u8> {
    let mac = [6, rng.u8(..), rng.u8(..), rng.u8(..), rng.u8(..), rng.u8(..)];
    let node = rng.choice(lab.nodes()).unwrap();
    let node_mac: Vec<u8> = node.mac().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect();
    let ethernet = |to: &[u8], protocol: [u8; 2], packet: Vec<u8>| [to, &mac, &protocol, &packet].concat();
    let claimed = *rng.choice(ours).unwrap();
    // Senders are few, because all of a machine's namespaces share one limit on neighbours.
    let (sender, own, other) = match claimed {
        IpAddr::V4(_) => (v4(rng.u8(200..204)), node.ipv4(), IpAddr::from([198, 18, rng.u8(..), rng.u8(..)])),
        IpAddr::V6(_) => (v6(rng.u16(0x200..0x204)), node.ipv6(), v6(rng.u16(0x1000..))),
    };
    let subject = octets(if rng.bool() { claimed } else { other });
    // Half pose as an agent that holds the address under the highest term.
    let tag: &[u8] = if rng.bool() { b"xtip\x02\x00\xff\xff\xff\xff" } else { &[0; 10] };
    let (sender, own, everyone) = (octets(sender), octets(own), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).octets());

    let arp = |operation: u8, from: &[u8], to: &[u8]| {
        let packet = [&[0, 1, 8, 0, 6, 4, 0, operation], &mac[..], from, &[0; 6], to, tag].concat();
        ethernet(&[0xff; 6], [8, 6], packet)
    };
    let ndp = |kind: u8, flags: u8, option: u8| {
        let message = [&[kind, 0, 0, 0, flags, 0, 0, 0], &subject[..], &[option, 1], &mac, &[253, 2], tag, &[0; 4]];
        ethernet(&[0x33, 0x33, 0, 0, 0, 1], [0x86, 0xdd], icmp_v6(&sender, &everyone, message.concat()))
    };
    let echo = |kind: u8| [[kind, 0], [0, 0], ECHO_ID, [0, 0]].concat();
    match (claimed.is_ipv4(), rng.u8(..4)) {
        (true, 0) => arp(1, &sender, &subject),
        (true, 1) => arp(1, &subject, &subject),
        (true, 2) => arp(2, &subject, &own),
        (true, _) => ethernet(&node_mac, [8, 0], icmp_v4(&sender, &own, echo(if rng.bool() { 8 } else { 0 }))),
        (false, 0) => ndp(135, 0, 1),
        (false, 1) => ndp(136, 0x20, 2),
        (false, 2) => ndp(136, 0, 2),
        (false, _) => ethernet(&node_mac, [0x86, 0xdd], icmp_v6(&sender, &own, echo(rng.u8(128..=129)))),
    }
}

fn icmp_v4(from: &[u8], to: &[u8], message: Vec<u8>) -> Vec<u8> {
    let header = [&[0x45, 0, 0, 20 + message.len() as u8, 0, 0, 0, 0, 64, 1, 0, 0], from, to].concat();
    [with_checksum(header, 10, &[]), with_checksum(message, 2, &[])].concat()
}

fn icmp_v6(from: &[u8], to: &[u8], message: Vec<u8>) -> Vec<u8> {
    let length = message.len() as u8;
    let message = with_checksum(message, 2, &[from, to, &[0, length, 0, 58]].concat());
    [&[0x60, 0, 0, 0, 0, length, 58, 255], from, to, &message].concat()
}

fn with_checksum(mut bytes: Vec<u8>, at: usize, pseudo_header: &[u8]) -> Vec<u8> {
    let words = pseudo_header.chunks(2).chain(bytes.chunks(2));
    let sum: u32 = words.map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    bytes[at..at + 2].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    bytes
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
