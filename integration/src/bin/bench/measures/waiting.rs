//! 1,000 LoadBalancer Services wait for a pool. Then it is created.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::{Lab, json, path_of, within};

use crate::contenders::{ADDRESS, Fleet};
use crate::instruments::arp::Asker;
use crate::instruments::store::{RUN, Store};
use crate::session::{NEVER, Session};

const COUNT: usize = 1_000;
const LONGEST: Duration = Duration::from_secs(120);
/// As many as extip's allocator has in flight.
const PATCHES_AT_ONCE: usize = 8;

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let fleet = Fleet::without_pool(&lab, session.contender());
    fleet.add_requestable_pool(&[&format!("{ADDRESS}/32")]);
    let store = Store::new(&lab, |service, _| service.load_balancer(), |_| ());
    let addresses = store.fill(COUNT);
    let ranges: Vec<_> = addresses.chunks(RUN).map(|range| format!("{}-{}", range[0], range[RUN - 1])).collect();
    let pool = fleet.contender.pool("bulk", json!({ "addresses": ranges })).expect("a contender with pools");
    session.begin();

    for run in 0..session.runs {
        if session.name == "extip" {
            session.record_for("waiting", "bare patches", bare_patches(&lab, &addresses).as_secs_f64());
        }
        store.fill(COUNT);
        fleet.start();
        wait_for_the_allocator(&fleet, run);
        fleet.wait_until_calm(Duration::from_secs(30));

        let (asker, start) = (Asker::new(&lab), Instant::now());
        lab.api().create(&pool);
        let silent = asker.count_silent(&addresses, LONGEST);
        session.record("waiting", if silent == 0 { start.elapsed().as_secs_f64() } else { NEVER });
        if silent > 0 {
            session.remark("waiting", &format!("{} had answered after {LONGEST:?}", COUNT - silent));
            break;
        }

        fleet.stop();
        lab.api().delete(&path_of(&pool));
        fleet.contender.forget_services(&lab);
        store.fill(COUNT);
    }
}

/// An election is no part of the measure.
fn wait_for_the_allocator(fleet: &Fleet, run: usize) {
    let service = fleet.serve(&format!("first-{run}"), ADDRESS);
    within(LONGEST, "the allocator is at work", || !service.ingress().is_empty());
    service.delete();
}

fn bare_patches(lab: &Lab, addresses: &[IpAddr]) -> Duration {
    let patches = addresses.iter().enumerate().map(|(number, address)| {
        (lab.service(&Store::name(number)).path(), json!({ "loadBalancer": { "ingress": [{ "ip": address }] } }))
    });
    let (patches, api, start) = (Vec::from_iter(patches), lab.api(), Instant::now());
    std::thread::scope(|scope| {
        for share in patches.chunks(COUNT / PATCHES_AT_ONCE) {
            scope.spawn(move || share.iter().for_each(|(path, status)| drop(api.patch_status(path, status))));
        }
    });
    start.elapsed()
}
