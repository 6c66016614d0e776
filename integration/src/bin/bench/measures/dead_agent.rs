//! Addresses that wait for something to end: a node whose agent has died, or a foreign host that answers.

use std::net::IpAddr;
use std::time::Instant;

use extip_lab::{Lab, Sniffer, pause, v4, v6};

use super::gaps::{ADDRESSES, FAMILIES, repair, repeat};
use crate::instruments::announcements;
use crate::session::{Session, milliseconds};

const NEW: [IpAddr; 2] = [v4(60), v6(0x60)];

pub fn run(session: &Session) {
    let lab = Lab::builder(3).flags(["--address-lifetime=10s"]).start();
    let n1 = lab.node(1);
    session.begin();

    repeat(session, &lab, "gap-killed", ADDRESSES, &[n1], || n1.agent().kill());
    repeat(session, &lab, "gap-frozen", ADDRESSES, &[n1], || n1.agent().freeze());
    session.attempt("orphan", || (0..session.runs).for_each(|_| orphan(session, &lab)));
    session.attempt("foreign", || (0..session.runs).for_each(|_| foreign_host_leaves(session, &lab)));
}

/// A new Service prefers the node whose agent has just died.
fn orphan(session: &Session, lab: &Lab) {
    repair(lab);
    lab.settle();
    let service = lab.service("new").external_ips(NEW).annotation("extip.io/preferred-nodes", "n1");
    lab.node(1).agent().kill();
    let (sniffers, start) = (NEW.map(|_| lab.sniff()), Instant::now());
    service.apply();
    record_arrivals(session, lab, "orphan", &sniffers, start);
}

fn foreign_host_leaves(session: &Session, lab: &Lab) {
    repair(lab);
    NEW.iter().for_each(|address| lab.foreign_host().add_address(address));
    lab.service("new").external_ips(NEW).apply();
    pause(1.0 + 2.0 * fastrand::f64());
    assert!(NEW.iter().all(|address| lab.holders(address).is_empty()), "a foreign host's address was bound");
    let (sniffers, start) = (NEW.map(|_| lab.sniff()), Instant::now());
    NEW.iter().for_each(|address| lab.foreign_host().remove_address(address));
    record_arrivals(session, lab, "foreign", &sniffers, start);
}

fn record_arrivals(session: &Session, lab: &Lab, figure: &str, sniffers: &[Sniffer; 2], start: Instant) {
    for ((family, address), sniffer) in FAMILIES.into_iter().zip(NEW).zip(sniffers) {
        let (_, at) = announcements::first(sniffer, |announced| announced == address);
        session.record_for(figure, family, milliseconds(at - start));
    }
    lab.client().eventually_reaches(NEW);
    lab.service("new").delete();
    extip_lab::eventually("they are released", || NEW.iter().all(|address| lab.holders(address).is_empty()));
}
