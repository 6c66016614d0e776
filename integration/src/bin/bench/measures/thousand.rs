//! A node that holds 1,000 addresses vanishes.

use std::time::{Duration, Instant};

use extip_lab::{Lab, bulk_v4, bulk_v6, pause};

use super::gaps::FAMILIES;
use crate::instruments::announcements;
use crate::session::{Session, milliseconds};

pub fn run(session: &Session) {
    let lab = Lab::with_nodes(3);
    let holder = lab.node(1);
    session.begin();

    for (family, addresses) in FAMILIES.into_iter().zip([bulk_v4(1000), bulk_v6(1000)]) {
        for (number, share) in addresses.chunks(250).enumerate() {
            let service = lab.service(&format!("web-{number}")).external_ips(share);
            service.annotation("extip.io/preferred-nodes", holder.name()).apply();
        }
        // A sample, since most machines limit all neighbour caches together to 1,024 entries.
        let sample: Vec<_> = addresses.iter().step_by(10).collect();
        for _ in 0..session.runs.min(5) {
            lab.eventually_only_on(holder, &addresses);
            lab.settle();
            lab.client().eventually_reaches(&sample);
            pause(1.0 + fastrand::f64() / 2.0);

            let (sniffer, start) = (lab.sniff(), Instant::now());
            holder.vanish();
            let end = announcements::last(&sniffer, &addresses, holder);
            let answering = lab.client().answering(&sample, Duration::from_secs(1));
            assert_eq!(answering.len(), sample.len(), "the client must reach them with the cache that it has");
            session.record_for("thousand", family, milliseconds(end - start));
            holder.reappear();
        }
    }
}
