//! Thirty nodes that share 300 addresses: their idle traffic, and the gap when one vanishes.

use std::time::Instant;

use extip_lab::{Frame, Lab, bulk_v4, pause};

use super::gaps::{ADDRESSES, record_gaps};
use super::idle::busiest;
use crate::session::Session;

pub fn run(session: &Session) {
    let lab = Lab::with_nodes(30);
    lab.settle();
    let addresses = bulk_v4(300);
    for (number, share) in addresses.chunks(10).enumerate() {
        lab.service(&format!("bulk-{number}")).external_ips(share).apply();
    }
    lab.eventually_serves(&addresses);
    session.begin();

    pause(8.0);
    for _ in 0..session.runs {
        let (sniffer, start) = (lab.sniff(), Instant::now());
        pause(5.0);
        let frames = sniffer.take();
        session.record("crowd-frames", busiest(&lab, &frames, start, |_| true));
        session.record("crowd-arp", busiest(&lab, &frames, start, Frame::is_arp_or_ndp));
    }
    for holder in lab.nodes().iter().cycle().take(session.runs) {
        lab.place(holder, "web", ADDRESSES);
        record_gaps(session, &lab, "gap-crowd", ADDRESSES, &[holder], || holder.vanish());
        holder.reappear();
    }
}
