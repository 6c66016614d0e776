//! From the request that creates a Service until its address can be reached.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::{Endpoint, Lab, Service, bulk_v4, bulk_v6, json, path_of, pause};

use super::gaps::FAMILIES;
use crate::contenders::{ADDRESS, Fleet};
use crate::instruments::announcements;
use crate::instruments::arp::Asker;
use crate::instruments::usage::megabytes;
use crate::session::{Session, milliseconds};

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let fleet = Fleet::install(&lab, session.contender());
    fleet.start();
    let first = fleet.serve("first", ADDRESS);
    fleet.steady_holder();
    session.begin();

    let addresses = bulk_v4(2 * session.runs);
    for (run, address) in addresses[..session.runs].iter().enumerate() {
        let service = fleet.contender.request(lab.service(&format!("balancer-{run}")), *address);
        service.endpoints([Endpoint::ready(lab.node(1))]);
        pause(0.3 + fastrand::f64() / 10.0);
        // By asking, every 10 ms or so: kube-vip answers long before it announces.
        let (asker, start) = (Asker::new(&lab), Instant::now());
        lab.api().create(&service.to_json());
        assert_eq!(asker.count_silent(&[*address], Duration::from_secs(30)), 0, "{address} must answer");
        session.record("new-balancer", milliseconds(start.elapsed()));
    }
    if session.name != "extip" {
        return;
    }

    let families = [addresses[session.runs..].to_vec(), bulk_v6(session.runs as u16)];
    for (family, addresses) in FAMILIES.into_iter().zip(families) {
        for (run, address) in addresses.into_iter().enumerate() {
            let service = lab.service(&format!("{}-{run}", family.to_lowercase())).external_ips([address]);
            session.record_for("new-external", family, arrive(&lab, &service, |announced| announced == address));
            assert!(lab.client().reaches(address), "{address} must answer");
        }
    }
    from_pool(session, &fleet, &first, "/28", "IPv4", "198.19.0.0/28", "198.19.");
    from_pool(session, &fleet, &first, "/48", "IPv6", "2001:db8:5::/48", "2001:db8:5:");
}

/// Fresh agents hand out addresses from a pool of this size.
fn from_pool(session: &Session, fleet: &Fleet, first: &Service, size: &str, family: &str, range: &str, prefix: &str) {
    let lab = fleet.lab;
    let pool = fleet.contender.pool("sized", json!({ "addresses": [range] })).expect("a pool");
    fleet.stop();
    first.delete();
    lab.api().create(&pool);
    fleet.start();
    // Its address shows that a leader has been elected.
    first.apply().eventually_gets([ADDRESS]);
    lab.settle();

    for run in 0..session.runs {
        let service = lab.service(&format!("pooled-{run}")).load_balancer().spec("ipFamilies", json!([family]));
        let time = arrive(lab, &service, |announced| announced.to_string().starts_with(prefix));
        session.record_for("pool-time", size, time);
        service.delete();
    }
    lab.nodes().iter().for_each(|node| session.record_for("pool-memory", size, megabytes(node, "VmRSS")));
    lab.api().delete(&path_of(&pool));
}

fn arrive(lab: &Lab, service: &Service, wanted: impl Fn(IpAddr) -> bool) -> f64 {
    pause(0.3);
    let (sniffer, start) = (lab.sniff(), Instant::now());
    lab.api().create(&service.to_json());
    milliseconds(announcements::first(&sniffer, wanted).1 - start)
}
