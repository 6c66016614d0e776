//! Resident memory on each of three nodes, once the daemons have started on a store and serve it.

use std::time::Duration;

use crate::contenders::Fleet;
use crate::instruments::arp::Asker;
use crate::instruments::usage::megabytes;
use crate::session::Session;

/// After this, memory is read although some addresses do not answer yet.
const LONGEST_START: Duration = Duration::from_secs(45);

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let fleet = Fleet::install(&lab, session.contender());
    let store = fleet.store();
    session.begin();

    for count in [100, 1_000, 10_000] {
        fleet.stop();
        let (figure, addresses) = (format!("memory-{count}"), store.fill(count));
        fleet.spawn();
        let silent = Asker::new(&lab).count_silent(&addresses, LONGEST_START);
        if silent == 0 {
            fleet.wait_until_calm(Duration::from_secs(6));
        } else {
            session.remark(&figure, &format!("{} had answered after {LONGEST_START:?}", count - silent));
        }
        for node in lab.nodes() {
            if !node.agent().is_running() {
                session.remark(&figure, "one of the three had exited");
                continue;
            }
            session.record(&figure, megabytes(node, "VmRSS"));
            session.record(&format!("anonymous-{count}"), megabytes(node, "RssAnon"));
        }
    }
}
