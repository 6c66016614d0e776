//! The API server is down for a minute a run, and then returns.

use extip_lab::{Address, Lab, pause};

use super::gaps::{ADDRESSES, FAMILIES};
use crate::session::Session;

pub fn run(session: &Session) {
    let lab = Lab::with_nodes(3);
    lab.place(lab.node(1), "web", ADDRESSES);
    lab.control_plane().stop();
    session.begin();

    let (recorder, streams) = (lab.record(), ADDRESSES.map(|address| lab.client().traffic(address)));
    pause(60.0 * session.runs as f64);
    lab.control_plane().start();
    lab.start_agents();
    lab.settle();

    for (family, stream) in FAMILIES.into_iter().zip(streams) {
        session.record_for("outage-packets", family, stream.stop().lost as f64);
    }
    let changes = recorder.events().into_iter().map(|event| event.address).filter(Address::is_ours);
    session.record("outage-changes", changes.count() as f64);
    session.remark("outage-changes", &format!("down for {} min", session.runs));
}
