//! What three nodes cost when nothing happens.

use std::time::{Duration, Instant};

use extip_lab::{Frame, Lab, Node, Value, pause};

use crate::contenders::Fleet;
use crate::instruments::arp::Asker;
use crate::instruments::usage::{audited, cpu_time, take_requests};
use crate::session::Session;

const WINDOW_SECONDS: f64 = 30.0;

pub fn with_many(session: &Session) {
    let lab = audited(Fleet::lab()).start();
    measure(session, &serving(session, &lab, 1000), "idle");
}

pub fn with_one(session: &Session) {
    let lab = audited(Fleet::lab()).start();
    let fleet = serving(session, &lab, 1);
    measure(session, &fleet, "idle-one");

    fleet.stop();
    for node in lab.nodes() {
        node.agent().flags(["--placement=every-node"]).start();
    }
    pause(10.0);
    for _ in 0..session.runs {
        let (before, start) = (fleet.cpu_time(), Instant::now());
        pause(WINDOW_SECONDS / 2.0);
        session.record("idle-every-node-cpu", percent_of_a_core(fleet.cpu_time() - before, start) / 3.0);
    }
}

/// Frames a second from the node that sent the most, counting those that `counts`.
fn busiest(lab: &Lab, frames: &[Frame], since: Instant, counts: fn(&Frame) -> bool) -> f64 {
    let sent_by = |node: &Node| frames.iter().filter(|frame| frame.from == node.name() && counts(frame)).count();
    lab.nodes().iter().map(sent_by).max().unwrap_or_default() as f64 / since.elapsed().as_secs_f64()
}

fn serving<'a>(session: &Session, lab: &'a Lab, count: usize) -> Fleet<'a> {
    let fleet = Fleet::install(lab, session.contender());
    let addresses = fleet.store().fill(count);
    fleet.start();
    assert_eq!(Asker::new(lab).count_silent(&addresses, Duration::from_secs(300)), 0, "addresses that do not answer");
    fleet.wait_until_calm(Duration::from_secs(30));
    fleet
}

fn measure(session: &Session, fleet: &Fleet, figure: &str) {
    let lab = fleet.lab;
    let record = |what: &str, value| session.record(&format!("{figure}-{what}"), value);
    let daemons = || lab.nodes().iter().map(|node| node.agent().with_process(cpu_time)).sum::<Duration>();
    session.begin();
    if !falls_idle(lab) {
        session.remark(&format!("{figure}-requests"), "it had not stopped writing about the Services");
    }

    for _ in 0..session.runs {
        take_requests(lab);
        let (sniffer, before, start) = (lab.sniff(), daemons(), Instant::now());
        pause(WINDOW_SECONDS);
        record("cpu", percent_of_a_core(daemons() - before, start) / 3.0);

        let requests = take_requests(lab);
        let reads = ["get", "list", "watch"];
        let writes = requests.iter().filter(|request| reads.iter().all(|verb| request["verb"] != *verb));
        record("writes", (writes.count() as f64 * 60.0 / WINDOW_SECONDS).round());
        record("requests", (requests.len() as f64 * 60.0 / WINDOW_SECONDS).round());

        let frames = sniffer.take();
        record("arp", busiest(lab, &frames, start, Frame::is_arp_or_ndp));
        record("frames", busiest(lab, &frames, start, |_| true));
    }
}

/// Leases, watches, and the lists of one item by which an agent checks a watch.
fn is_routine(request: &Value) -> bool {
    let mut parameters = request["requestURI"].as_str().unwrap_or_default().split(['?', '&']);
    let checks_a_watch = request["verb"] == "list" && parameters.any(|parameter| parameter == "limit=1");
    request["verb"] == "watch" || request["objectRef"]["resource"] == "leases" || checks_a_watch
}

/// Waits for ten seconds of only routine requests: the last Events and statuses are out.
fn falls_idle(lab: &Lab) -> bool {
    (0..20).any(|_| {
        take_requests(lab);
        pause(10.0);
        let requests = take_requests(lab);
        let work: Vec<_> = requests.iter().filter(|request| !is_routine(request)).collect();
        work.last()
            .inspect(|last| eprintln!("{} requests, such as {} {}", work.len(), last["verb"], last["requestURI"]))
            .is_none()
    })
}

fn percent_of_a_core(used: Duration, since: Instant) -> f64 {
    100.0 * used.as_secs_f64() / since.elapsed().as_secs_f64()
}
