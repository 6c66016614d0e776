//! One Service's failover while a huge Service arrives, and a restart with 160,000 guarded ports.

use std::net::IpAddr;
use std::time::Instant;

use extip_lab::{Lab, Service, bulk_v4, eventually, pause, v4};

use crate::session::{Session, milliseconds};

const WEB: IpAddr = v4(50);

pub fn run(session: &Session) {
    let lab = Lab::with_nodes(3);
    lab.service("web").external_ips([WEB]).apply();
    let addresses = bulk_v4(256);
    let crowded = lab.service("crowded").local().external_ips(&addresses);
    let slices = crowded.full_slices(lab.nodes(), 100);
    let terms = Vec::from_iter((0..30_000).map(|number| format!("!k{number}"))).join(",");
    let picky = lab.service("picky").external_ips(&addresses[..32]).annotation("extip.io/node-selector", terms);
    let wide = with_ports(&lab, 5_000).external_ips(&addresses[..32]);
    session.begin();

    for _ in 0..session.runs.min(5) {
        crowded.apply();
        session.record("huge-endpoints", gap(&lab, || lab.api().create_all(&slices)));
        crowded.delete();
        slices.iter().for_each(|slice| lab.api().delete(&extip_lab::path_of(slice)));
        for (figure, service) in [("huge-selector", &picky), ("huge-ports", &wide)] {
            session.record(figure, gap(&lab, || _ = lab.api().create(&service.to_json())));
            service.delete();
        }
    }

    let (node, last) = (lab.node(1), addresses[15]);
    let widest = with_ports(&lab, 10_000).external_ips(&addresses[..16]);
    let _listener = node.serve_http(20_000);
    lab.api().create(&widest.annotation("extip.io/preferred-nodes", node.name()).to_json());
    lab.eventually_only_on(node, &addresses[..16]);
    eventually("the last port is open", || lab.client().fetch(last, 20_000).is_some());
    for _ in 0..session.runs.min(5) {
        node.agent().stop();
        let start = Instant::now();
        node.agent().spawn();
        eventually("/healthz answers", || node.agent().http_get("/healthz").is_some_and(|answer| answer.is_success()));
        session.record("huge-restart", milliseconds(start.elapsed()));
        node.agent().wait_until_ready();
    }
}

fn with_ports(lab: &Lab, count: u16) -> Service<'_> {
    lab.service("wide").ports((1..=count).map(|number| ("TCP", 2 * number, 2 * number)))
}

/// The holder of `WEB` vanishes as `input` reaches the agents.
fn gap(lab: &Lab, input: impl FnOnce()) -> f64 {
    lab.settle();
    let (holder, traffic) = (lab.holder(WEB), lab.client().traffic(WEB));
    pause(1.0 + fastrand::f64() / 2.0);
    input();
    holder.vanish();
    traffic.eventually_flows();
    let gap = milliseconds(traffic.stop().longest_gap);
    holder.reappear();
    gap
}
