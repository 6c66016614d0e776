//! False moves: nothing fails, but the served link loses a tenth of its frames.

use extip_lab::pause;

use crate::contenders::{ADDRESS, Fleet};
use crate::instruments::announcements::count_moves;
use crate::session::Session;

pub fn run(session: &Session) {
    let lab = Fleet::lab().start();
    let fleet = Fleet::install(&lab, session.contender());
    fleet.start();
    let _ = fleet.serve("echo", ADDRESS);
    if session.name.starts_with("keepalived") {
        // It has no use for them, and the labs beside this one have for the processor.
        lab.control_plane().stop();
        lab.control_plane().stop_etcd();
    }
    session.begin();

    let (mut holder, sniffer) = (fleet.steady_holder().name().to_owned(), lab.sniff());
    lab.lose_packets(10);
    let mut total = 0;
    for _ in 0..session.runs {
        pause(60.0);
        assert!(lab.nodes().iter().all(|node| node.agent().is_running()), "a daemon has exited");
        let moves = count_moves(&sniffer, ADDRESS, &mut holder);
        session.record("loss", moves as f64);
        total += moves;
    }
    session.remark("loss", &format!("{total} in all"));
}
