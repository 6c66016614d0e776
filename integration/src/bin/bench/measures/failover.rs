//! What a client of one Service sees, through real kube-proxy, when its holder is lost, restarted or drained.

use std::net::SocketAddr;
use std::time::Duration;

use extip_lab::{Node, ProxyMode, Traffic, eventually, pause};

use crate::contenders::{ADDRESS, Fleet};
use crate::instruments::announcements::count_moves;
use crate::instruments::arp::Asker;
use crate::instruments::connections::{Connections, serve_tcp_echo};
use crate::instruments::priority::urgently;
use crate::session::{NEVER, Session, milliseconds};

const ECHO: u16 = 7;
const LONGEST_GAP: Duration = Duration::from_secs(30);

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let _backends = (urgently(|| lab.foreign_host().serve_udp_echo(ECHO)), serve_tcp_echo(lab.foreign_host(), ECHO));
    lab.nodes().iter().for_each(|node| node.start_kube_proxy(ProxyMode::Newest));
    let fleet = Fleet::install(&lab, session.contender());
    fleet.start();
    let _ = fleet.serve("echo", ADDRESS);
    fleet.steady_holder();
    session.begin();

    session.attempt("vanish", || (0..session.runs).for_each(|_| session.record("vanish", vanish(&fleet, false))));
    session.attempt("drain", || (0..session.runs).for_each(|_| drain(session, &fleet)));
    session.attempt("restart", || (0..session.runs).for_each(|_| restart(session, &fleet)));
    session.attempt("vanish-in-outage", || {
        let gaps = (0..session.runs).map(|_| vanish(&fleet, true));
        let recorded = gaps.inspect(|gap| session.record("vanish-in-outage", *gap));
        // Two runs show that it does not fail over at all.
        recorded.filter(|gap| *gap == NEVER).take(2).count();
    });
}

fn vanish(fleet: &Fleet, in_outage: bool) -> f64 {
    let (holder, traffic) = under_traffic(fleet);
    let control_plane = fleet.lab.control_plane();
    if in_outage {
        control_plane.freeze();
        pause(1.0);
    }
    holder.vanish();
    let recovered = traffic.flows_within(LONGEST_GAP);
    // Two nodes may both step in, and one of them out again.
    pause(0.5);
    let gap = milliseconds(traffic.stop().longest_gap);

    control_plane.thaw();
    Fleet::wipe(holder);
    holder.reappear();
    fleet.start();
    if recovered { gap } else { NEVER }
}

fn drain(session: &Session, fleet: &Fleet) {
    let (holder, traffic) = under_traffic(fleet);
    let connections = Connections::open(fleet.lab.client(), SocketAddr::new(ADDRESS, ECHO));
    let sniffer = fleet.lab.sniff();
    fleet.contender.drain(holder);
    eventually("another node announces it", || count_moves(&sniffer, ADDRESS, &mut holder.name().to_owned()) > 0);
    let asker = Asker::new(fleet.lab);
    eventually("the holder lets go", || !asker.holders(ADDRESS).contains(&holder));
    traffic.eventually_flows();
    session.record("drain", milliseconds(traffic.stop().longest_gap));
    session.record("drain-connections", connections.percent_broken());

    fleet.contender.undrain(holder);
    fleet.start();
}

fn restart(session: &Session, fleet: &Fleet) {
    let (holder, traffic) = under_traffic(fleet);
    let connections = Connections::open(fleet.lab.client(), SocketAddr::new(ADDRESS, ECHO));
    let sniffer = fleet.lab.sniff();
    for node in fleet.lab.nodes() {
        node.agent().stop();
        // About the time that a kubelet takes to replace a pod.
        pause(1.0);
        fleet.start();
        pause(1.0);
    }
    fleet.steady_holder();
    session.record("restart-packets", traffic.stop().lost as f64);
    session.record("restart-moves", count_moves(&sniffer, ADDRESS, &mut holder.name().to_owned()) as f64);
    session.record("restart-connections", connections.percent_broken());
}

fn under_traffic<'a>(fleet: &Fleet<'a>) -> (&'a Node, Traffic) {
    let holder = fleet.steady_holder();
    let client = fleet.lab.client();
    client.forget_neighbours();
    let traffic = urgently(|| client.udp_traffic(ADDRESS, ECHO));
    // So that the event falls anywhere between two heartbeats.
    pause(0.1 + fastrand::f64());
    (holder, traffic)
}
