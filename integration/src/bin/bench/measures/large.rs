//! One node, with 100 and then 10,000 Services that each have an external IP and five endpoints.

use std::io::Write;
use std::net::IpAddr;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use extip_lab::{Lab, Node, Receiver, Recorder, Value, extip_binary, pause, run as run_command, v4, within};

use crate::contenders::everything_on;
use crate::instruments::store::Store;
use crate::instruments::usage::{audited, cpu_time, cpu_time_of, megabytes, take_requests};
use crate::session::{Session, milliseconds};

const SERVICES: &str = "/api/v1/services";
const EVERY_NODE: &str = "--placement=every-node";
const PATIENCE: Duration = Duration::from_secs(180);

pub fn run(session: &Session) {
    let lab = audited(Lab::builder(1)).without_agents().start();
    lab.define_pools();
    let node = lab.node(1);
    let store = Store::new(&lab, |service, address| service.external_ips([address]), |_| ());
    session.begin();

    bind(node, &[EVERY_NODE], &store.fill(100));
    session.attempt("latency", || latency(session, &lab, "100 Services"));

    clear(node);
    let addresses = store.fill(10_000);
    wait_for_the_api_server(&lab);
    for _ in 0..session.runs.min(3) {
        session.record_for("start", "list and ip -batch", floor(&lab, &addresses).as_secs_f64());
        session.record_for("start", "one-node", bind(node, &[], &addresses).as_secs_f64());
        session.record_for("start", "every-node", bind(node, &[EVERY_NODE], &addresses).as_secs_f64());
    }
    session.attempt("latency", || latency(session, &lab, "10,000 Services"));
    session.record_for("peak", "every-node", megabytes(node, "VmHWM"));

    bind(node, &[], &addresses);
    session.attempt("status", || status(session, &lab, addresses.len()));
    relist(&lab);
    session.record_for("peak", "one-node, with a relist", megabytes(node, "VmHWM"));

    let receiver = Receiver::http();
    bind(node, &everything_on(&receiver).each_ref().map(String::as_str), &addresses);
    within(PATIENCE, "a webhook arrives", || !receiver.requests().is_empty());
    pause(15.0);
    assert!(node.agent().http_get("/metrics").is_some_and(|response| response.is_success()), "no metrics");
    session.record_for("peak", "everything on", megabytes(node, "VmHWM"));
}

/// From starting the agent on an empty node until the last address is in the kernel.
fn bind(node: &Node, flags: &[&str], addresses: &[IpAddr]) -> Duration {
    clear(node);
    let (recorder, start) = (Recorder::start([&**node]), Instant::now());
    node.agent().flags(flags).spawn();
    last_addition(&recorder, addresses.len()) - start
}

/// What listing the Services and adding their addresses costs with no agent.
fn floor(lab: &Lab, addresses: &[IpAddr]) -> Duration {
    let node = lab.node(1);
    clear(node);
    let batch = |verb: &str| String::from_iter(addresses.iter().map(|ip| format!("address {verb} {ip}/32 dev eth0\n")));
    let additions = batch("add");
    let (recorder, start) = (Recorder::start([&**node]), Instant::now());
    assert!(lab.api().request("GET", SERVICES, &Value::Null).is_success());
    node.ip(&additions);
    let time = last_addition(&recorder, addresses.len()) - start;
    drop(recorder);
    node.ip(&batch("del"));
    time
}

fn last_addition(recorder: &Recorder, count: usize) -> Instant {
    let mut last = None;
    within(PATIENCE, "all are bound", || {
        pause(0.5);
        let additions = recorder.events().into_iter().filter(|event| event.added && event.address.ip.is_ipv4());
        last = additions.map(|event| event.at).nth(count - 1);
        last.is_some()
    });
    last.expect("an addition")
}

fn clear(node: &Node) {
    if node.agent().is_running() {
        node.agent().stop();
        run_command(node.command(extip_binary()).arg("cleanup"), "");
    }
}

/// How much later than a bare watch sees a new Service its address is in the kernel, and what that costs the agent.
fn latency(session: &Session, lab: &Lab, subject: &str) {
    let node = lab.node(1);
    wait_for_the_api_server(lab);
    let (sender, seen) = mpsc::channel();
    let mut watch = lab.api().watch(SERVICES);
    std::thread::spawn(move || watch.try_for_each(|event| sender.send((Instant::now(), event)).ok()));
    let recorder = Recorder::start([&**node]);

    let addresses: Vec<_> = (50..=254).map(v4).take(10 * session.runs).collect();
    let services =
        Vec::from_iter(addresses.iter().enumerate().map(|(n, ip)| lab.service(&format!("new-{n}")).external_ips([ip])));
    // Nearly all of the worker's time is the kernel's, which walks every address on the link to add one.
    let used = || node.agent().with_process(|agent| [cpu_time(agent), cpu_time_of(agent, |thread| thread != "worker")]);
    for ten in services.chunks(10) {
        let (before, start) = (used(), Instant::now());
        for service in ten {
            lab.api().create(&service.to_json());
            pause(0.05);
        }
        // What it spends anyway in as long, mostly on the Events of its start, is no cost of these.
        let after = used();
        pause(start.elapsed().as_secs_f64());
        let rested = used();
        for (part, figure) in ["event-cpu", "event-own-cpu"].into_iter().enumerate() {
            let [before, after, rested] = [before, after, rested].map(|used| milliseconds(used[part]));
            session.record_for(figure, subject, ((after - before) - (rested - after)) / 10.0);
        }
    }
    last_addition(&recorder, addresses.len());

    let (bound, seen) = (recorder.events(), Vec::from_iter(seen.try_iter()));
    for address in addresses {
        let kernel = bound.iter().find(|event| event.address.ip == address).expect("a bind").at;
        let names_it =
            |(_, event): &&(Instant, Value)| event["object"]["spec"]["externalIPs"][0] == address.to_string();
        let (watch, _) = *seen.iter().find(names_it).expect("a watch event");
        session.record_for("latency", subject, milliseconds(kernel - watch) - milliseconds(watch - kernel));
    }
    services.iter().for_each(|service| service.delete());
    bare_additions(session, node, subject);
}

/// The kernel's share of the latency: from a line to a waiting `ip -batch` until its address is there.
fn bare_additions(session: &Session, node: &Node, subject: &str) {
    let mut ip = node.command("ip").args(["-batch", "-"]).stdin(Stdio::piped()).spawn().expect("ip");
    let (mut orders, address) = (ip.stdin.take().expect("a pipe"), v4(49));
    let mut order = |verb: &str| {
        let (line, start) = (format!("address {verb} {address}/32 dev eth0\n"), Instant::now());
        orders.write_all(line.as_bytes()).expect("ip to read");
        pause(0.05);
        start
    };
    let recorder = Recorder::start([&**node]);
    pause(2.0);
    let starts = Vec::from_iter((0..10 * session.runs).map(|_| [order("add"), order("del")]));
    drop(orders);
    assert!(ip.wait().expect("ip's status").success());

    let additions = recorder.events().into_iter().filter(|event| event.added && event.address.ip == address);
    for ([start, _], addition) in starts.into_iter().zip(additions) {
        session.record_for("bare-addition", subject, milliseconds(addition.at - start));
    }
}

fn status(session: &Session, lab: &Lab, count: usize) {
    lab.settle();
    for _ in 0..session.runs {
        let start = Instant::now();
        let status = lab.extip(&["status"]);
        session.record("status", start.elapsed().as_secs_f64());
        assert!(status.stdout.lines().count() > count, "status left addresses out: {}", status.stderr);
    }
}

/// A restarted API server has no history, so a watch from before must list again.
fn relist(lab: &Lab) {
    let agent = lab.node(1).agent();
    agent.freeze();
    lab.control_plane().stop();
    lab.control_plane().start();
    take_requests(lab);
    lab.service("after-the-relist").external_ips([v4(50)]).apply();
    agent.thaw();
    within(PATIENCE, "the agent catches up", || {
        pause(0.5);
        lab.node(1).holds(v4(50))
    });
    let is_relist = |request: &Value| request["verb"] == "list" && request["objectRef"]["resource"] == "services";
    assert!(take_requests(lab).iter().any(is_relist), "the agent did not list the Services again");
    pause(3.0);
    lab.service("after-the-relist").delete();
}

/// Until it has digested what was written.
fn wait_for_the_api_server(lab: &Lab) {
    let used = || lab.control_plane().with_server(cpu_time);
    for _ in 0..15 {
        let before = used();
        pause(1.0);
        if used() - before < Duration::from_millis(150) {
            return;
        }
    }
}
