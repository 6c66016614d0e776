//! Hundreds of addresses: how they spread and move, and what they cost when nothing happens.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::*;

const AUDIT_POLICY: &str = "
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules: [{level: Metadata, users: [extip], verbs: [create, update, patch, delete]}]
";

#[scenario]
fn addresses_spread_evenly_and_a_lost_node_moves_only_its_own() {
    let lab = Lab::with_nodes(3);
    lab.settle();
    let addresses = [bulk_v4(200), bulk_v6(100)].concat();
    lab.api().create_all(&services(&lab, &addresses, 3).iter().map(Service::to_json).collect::<Vec<_>>());
    lab.eventually_serves(&addresses);
    lab.settle();
    for node in lab.nodes() {
        assert!((75..=125).contains(&node.held().len()), "{node:?} holds {} of 300", node.held().len());
    }
    let (others, recorder) = (&lab.node(2).held() | &lab.node(3).held(), lab.record());

    lab.node(1).power_off();

    lab.eventually_serves(&addresses);
    lab.client().eventually_reaches(&addresses);
    recorder.assert_untouched(others);
}

#[scenario]
fn a_thousand_addresses_cost_no_more_than_one_when_idle_and_all_fail_over() {
    let audit = ["--audit-policy-file=audit.yaml", "--audit-log-path=audit.log"];
    let builder = Lab::builder(3).file("audit.yaml", AUDIT_POLICY).api_server_flags(audit);
    let lab = builder.flags(["--address-lifetime=20s"]).start();
    let addresses = bulk_v4(1000);
    lab.place(lab.node(1), "one", [v4(50)]);
    let with_one = idle_writes(&lab);

    for service in services(&lab, &addresses, 250) {
        service.annotation("extip.io/preferred-nodes", "n1").apply();
    }
    lab.eventually_only_on(lab.node(1), &addresses);
    lab.settle();
    assert_eq!(idle_writes(&lab), with_one);

    let (sniffer, start) = (lab.sniff(), Instant::now());
    lab.node(1).power_off();
    lab.eventually_serves(&addresses);
    println!("all were bound again after {:?}", start.elapsed());
    eventually("all are announced", || {
        let frames = sniffer.frames().into_iter().filter(|frame| frame.from != "n1");
        frames.filter_map(|frame| frame.announces()).collect::<BTreeSet<_>>().is_superset(&ips(&addresses))
    });
    // A sample, since most machines limit all neighbour caches together to 1,024 entries.
    lab.client().eventually_reaches(addresses.iter().step_by(10));
}

#[scenario]
fn the_announce_rate_paces_probes_and_announcements_together() {
    let lab = Lab::builder(1).flags(["--announce-rate=100"]).start();
    let addresses = [bulk_v4(40), bulk_v6(40)].concat();
    let (start, sniffer) = (Instant::now(), lab.sniff());

    lab.service("web").external_ips(&addresses).apply();

    eventually("all are announced", || addresses.iter().all(|address| !sniffer.announcers(address).is_empty()));
    let frames = sniffer.frames().into_iter().filter(|frame| frame.from == "n1" && frame.is_arp_or_ndp());
    for (earlier, frame) in frames.enumerate() {
        let allowed = 20.0 + 100.0 * (frame.at - start).as_secs_f64();
        assert!(earlier as f64 <= allowed, "{earlier} frames in {:?}", frame.at - start);
    }
}

fn services<'a>(lab: &'a Lab, addresses: &[IpAddr], each: usize) -> Vec<Service<'a>> {
    let shares = addresses.chunks(each).enumerate();
    shares.map(|(number, share)| lab.service(&format!("web-{number}")).external_ips(share)).collect()
}

/// Waits for a period in which the link is quiet and only Leases are written; returns their names.
#[track_caller]
fn idle_writes(lab: &Lab) -> BTreeSet<String> {
    const PERIOD: Duration = Duration::from_secs(5);
    let audit = || std::fs::read_to_string(lab.path("audit.log")).unwrap();
    let mut written = BTreeSet::new();
    within(Duration::from_secs(90), "the agents fall idle", || {
        let (earlier, sniffer, start) = (audit().lines().count(), lab.sniff(), Instant::now());
        std::thread::sleep(PERIOD);
        let frames = sniffer.take();
        let writes: Vec<Value> = audit().lines().skip(earlier).filter_map(|line| line.parse().ok()).collect();
        let seconds = start.elapsed().as_secs() as usize;

        written = writes.iter().map(|write| write["objectRef"]["name"].to_string()).collect();
        let chatter = |node: &Node| frames.iter().filter(|f| f.from == node.name() && f.is_arp_or_ndp()).count();
        let most_frames = lab.nodes().iter().map(chatter).max().unwrap();
        println!("in {seconds} s: {most_frames} frames from one node, {} writes to {written:.300?}", writes.len());
        most_frames < 5 * seconds
            && writes.len() <= written.len() * seconds
            && writes.iter().all(|write| write["objectRef"]["resource"] == "leases")
    });
    // The elected agent renews its own Lease at a pace that may miss the period.
    written.retain(|name| !name.contains("extip-leader"));
    written
}
