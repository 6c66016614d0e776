//! Resident memory on each of three nodes, once the daemons have started on a store and serve it.

use std::net::IpAddr;
use std::time::Duration;

use extip_lab::{Receiver, pause};

use crate::contenders::{Fleet, everything_on};
use crate::instruments::arp::Asker;
use crate::instruments::usage::megabytes;
use crate::session::Session;

/// After this, memory is read although some addresses do not answer yet.
const LONGEST_START: Duration = Duration::from_secs(45);

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let fleet = Fleet::install(&lab, session.contender());
    let store = fleet.store();
    session.begin();

    let mut addresses = Vec::new();
    for count in [100, 1_000, 10_000] {
        addresses = store.fill(count);
        for _ in 0..session.runs.div_ceil(lab.nodes().len()) {
            fleet.spawn();
            measure(session, &fleet, &addresses);
            fleet.stop();
        }
    }
    if session.name == "extip" {
        with_everything_on(session, &fleet, &addresses);
    }
}

fn measure(session: &Session, fleet: &Fleet, addresses: &[IpAddr]) {
    let (count, lab) = (addresses.len(), fleet.lab);
    let figure = format!("memory-{count}");
    let silent = Asker::new(lab).count_silent(addresses, LONGEST_START);
    if silent == 0 {
        fleet.wait_until_calm(Duration::from_secs(6));
    } else {
        session.remark(&figure, &format!("in one start, {} had answered after {LONGEST_START:?}", count - silent));
    }
    for node in lab.nodes() {
        if !node.agent().is_running() {
            session.remark(&figure, "not counting daemons that had exited");
            continue;
        }
        session.record(&figure, megabytes(node, "VmRSS"));
        session.record(&format!("anonymous-{count}"), megabytes(node, "RssAnon"));
    }
}

fn with_everything_on(session: &Session, fleet: &Fleet, addresses: &[IpAddr]) {
    let (receiver, nodes) = (Receiver::http(), fleet.lab.nodes());
    for _ in 0..session.runs.div_ceil(nodes.len()) {
        nodes.iter().for_each(|node| node.agent().flags(everything_on(&receiver)).spawn());
        assert_eq!(Asker::new(fleet.lab).count_silent(addresses, LONGEST_START), 0, "addresses that do not answer");
        pause(15.0);
        nodes.iter().for_each(|node| session.record("memory-everything", megabytes(node, "VmRSS")));
        fleet.stop();
    }
    assert!(!receiver.requests().is_empty(), "no webhook arrived");
}
