//! A cluster that grows to 300 real agents: its idle traffic at each size, and the gap when a node vanishes.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::{Frame, Lab, Node, Payload, Process, bulk_v4, eventually, pause, v6, within};

use super::gaps::record_gaps;
use crate::instruments::priority::favouring;
use crate::session::Session;

/// Nodes and addresses. All agents share the machine's cores, which cannot place many addresses among 300.
const SIZES: [(usize, usize); 4] = [(15, 150), (30, 150), (100, 300), (300, 30)];
/// More agents would fill two cores with their echoes, so they send a tenth as many. Leases are renewed as usual.
const MOST_AT_DEFAULTS: usize = 100;
const WEB: [IpAddr; 2] = [IpAddr::V4(std::net::Ipv4Addr::new(198, 18, 200, 1)), v6(0x2000)];
/// Longer than a round of the leader's summaries.
const SETTLING_SECONDS: f64 = 15.0;
/// A kernel checks each neighbour at least this often.
const WINDOW: Duration = Duration::from_secs(50);

pub fn run(session: &Session) {
    let lab = Lab::builder(SIZES[SIZES.len() - 1].0).without_agents().without_node_objects().start();
    session.begin();
    let mut started = 0;
    for (size, count) in SIZES {
        if size > MOST_AT_DEFAULTS {
            lab.nodes().iter().for_each(|node| node.agent().flags(["--failover-time=3s"]).kill());
            started = 0;
        }
        join(&lab, &lab.nodes()[std::mem::replace(&mut started, size)..size]);
        let addresses = bulk_v4(count);
        for (number, share) in addresses.chunks(10).enumerate() {
            lab.service(&format!("bulk-{number}")).external_ips(share).apply();
            lab.eventually_serves(share);
        }
        wait_for_summaries(&lab, size);
        measure_idle(session, &lab, &format!("{size} nodes"));

        if [30, 100].contains(&size) {
            measure_gaps(session, &lab, size);
        }
        lab.api().kubectl(&["delete", "services", "--field-selector=metadata.name!=kubernetes"], "");
        eventually("the addresses are released", || lab.placement().is_empty());
    }
}

fn join(lab: &Lab, nodes: &[Node]) {
    nodes.iter().filter(|node| lab.api().find(&node.path()).is_none()).for_each(Node::register);
    for batch in nodes.chunks(10) {
        batch.iter().for_each(|node| node.agent().spawn());
        batch.iter().for_each(|node| node.agent().wait_until_ready());
    }
    lab.settle();
}

/// Starting many agents on few cores delays the leader's summaries, and the agents then watch the heartbeats themselves.
fn wait_for_summaries(lab: &Lab, size: usize) {
    let watches = || lab.api().metric(&["apiserver_longrunning_requests{", r#"resource="leases""#]);
    let mut calm_rounds = 0;
    within(Duration::from_secs(300), "only the leader watches the heartbeats", || {
        pause(SETTLING_SECONDS);
        calm_rounds = if watches() < size as f64 + 5.0 { calm_rounds + 1 } else { 0 };
        calm_rounds > usize::from(size > MOST_AT_DEFAULTS)
    });
}

/// Each broadcast of a failover wakes every agent, and the standbys would not have to wait for that on machines of
/// their own. So the gap is measured as it is, and with the standbys ahead of the other agents.
fn measure_gaps(session: &Session, lab: &Lab, size: usize) {
    let mut holders = lab.nodes()[1..size].iter().cycle();
    for (figure, favours_standbys) in [(format!("gap-{size}"), true), (format!("gap-{size}-shared"), false)] {
        for holder in holders.by_ref().take(session.runs) {
            lab.place(holder, "web", WEB);
            let sniffer = lab.sniff();
            pause(1.0);
            let frames = sniffer.take();
            drop(sniffer);
            let to_holder = frames.iter().filter(|frame| frame.payload == Payload::EchoRequest { to: holder.ipv4() });
            let senders = BTreeSet::from_iter(to_holder.map(|frame| &*frame.from));
            let standbys = lab.nodes().iter().filter(|node| favours_standbys && senders.contains(node.name()));
            let processes = Vec::from_iter(standbys.map(|node| node.agent().with_process(Process::pid)));
            favouring(&processes, || record_gaps(session, lab, &figure, WEB, &[holder], || holder.vanish()));
            holder.reappear();
            // Every agent reviews every address when the node returns.
            pause(size as f64 / 30.0);
        }
    }
}

fn measure_idle(session: &Session, lab: &Lab, subject: &str) {
    let events = || (lab.api().metric(&["apiserver_watch_events_total"]), Instant::now());
    let (events_before, counted_from) = events();
    // Reading the metrics holds up the API server.
    pause(2.0);
    let (sniffer, start) = (lab.sniff(), Instant::now());
    let mut frames = Vec::new();
    while start.elapsed() < WINDOW {
        pause(1.0);
        frames.extend(sniffer.take().into_iter().map(|frame| Frame { bytes: Vec::new(), ..frame }));
    }
    drop(sniffer);
    let (events_after, counted_until) = events();
    let seconds = (counted_until - counted_from).as_secs_f64();
    session.record_for("crowd-events", subject, (events_after - events_before) / seconds);

    let record = |figure, seconds: u64, counts: fn(&Frame) -> bool| {
        let mut sent = vec![HashMap::<&str, f64>::new(); (WINDOW.as_secs() / seconds) as usize];
        for frame in frames.iter().filter(|frame| frame.from.starts_with('n') && counts(frame)) {
            let window = sent.get_mut(((frame.at - start).as_secs() / seconds) as usize);
            window.into_iter().for_each(|window| *window.entry(&frame.from).or_default() += 1.0);
        }
        for window in sent {
            session.record_for(figure, subject, window.into_values().fold(0.0, f64::max) / seconds as f64);
        }
    };
    record("crowd-frames", 5, |_| true);
    record("crowd-arp", 5, Frame::is_arp_or_ndp);
    record("crowd-arp-second", 1, Frame::is_arp_or_ndp);
}
