//! Something else changes the interface. Resync is off, so only a notification can bring the repair.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::*;

const ADDRESSES: [IpAddr; 2] = [v4(50), v6(0x50)];

#[scenario]
fn a_lost_address_is_back_and_announced() {
    let lab = Lab::builder(1).flags(["--resync=0"]).start();
    let node = lab.node(1);
    lab.place(node, "web", ADDRESSES);

    let accidents: [(&str, &dyn Fn()); 4] = [
        ("deleted", &|| ADDRESSES.into_iter().for_each(|address| node.remove_address(address))),
        ("flushed", &|| node.ip("address flush dev eth0 scope global")),
        ("bounced", &|| node.ip("link set eth0 down")),
        ("recreated", &|| node.recreate_served_link()),
    ];
    for (name, accident) in accidents {
        println!("the address is {name}");
        let sniffer = lab.sniff();
        // Or a repeat of an earlier announcement would pass for a new one.
        eventually("the announcements have ended", || {
            sniffer.take();
            pause(2.5);
            sniffer.frames().iter().all(|frame| frame.announces().is_none())
        });

        accident();
        node.configure_served_link();

        node.eventually_holds(ADDRESSES);
        eventually("both are announced", || ADDRESSES.iter().all(|address| !sniffer.announcers(address).is_empty()));
        lab.client().eventually_reaches(ADDRESSES);
    }
}

#[scenario]
fn an_endless_fight_with_a_network_manager_backs_off_and_is_reported() {
    let lab = Lab::builder(1).flags(["--resync=0"]).start();
    let node = lab.node(1);
    lab.place(node, "web", [v4(50)]);

    let (start, mut removals, mut is_reported) = (Instant::now(), 0, false);
    while start.elapsed() < Duration::from_secs(8) {
        if node.holds(v4(50)) {
            node.remove_address(v4(50));
            removals += 1;
        } else if !is_reported {
            is_reported = node.agent().metric(r#"extip_addresses{state="BindFailed"}"#) == Some(1.0);
        }
        pause(0.01);
    }

    assert!((2..40).contains(&removals), "it came back {removals} times");
    assert!(is_reported, "it was reported as held while it was on no link");
    node.agent().eventually_logs(&["WARN", "198.51.100.50"]);
    let lines = node.agent().lines_about(v4(50));
    assert!(lines.len() < 15, "{lines:#?}");
    node.eventually_holds([v4(50)]);
}

#[scenario]
fn an_address_that_keeps_being_removed_moves_to_a_peer_and_stays_there() {
    let lab = Lab::builder(2).flags(["--resync=0"]).start();
    let (troubled, peer) = (lab.node(1), lab.node(2));
    // The preference would draw the addresses back.
    let web = lab.service("web").dual_stack().external_ips(ADDRESSES);
    web.annotation("extip.io/preferred-nodes", troubled.name()).apply();
    lab.eventually_only_on(troubled, ADDRESSES);
    lab.settle();

    let (host, start) = (Host::clone(troubled), Instant::now());
    let _manager = Worker::repeat(move || {
        for found in host.addresses().into_iter().filter(Address::is_ours) {
            try_run(
                host.command("ip").args(["address", "del", &format!("{}/{}", found.ip, found.prefix), "dev", "eth0"]),
                "",
            );
        }
        pause(0.02);
    });

    peer.eventually_holds(ADDRESSES);
    println!("the peer took over after {:?}", start.elapsed());
    lab.settle();
    let (recorder, streams) = (lab.record(), ADDRESSES.map(|address| lab.client().traffic(address)));
    pause(20.0);
    recorder.assert_nothing_moved();
    streams.into_iter().for_each(Traffic::assert_nothing_lost);
    lab.client().eventually_reaches(ADDRESSES);
}
