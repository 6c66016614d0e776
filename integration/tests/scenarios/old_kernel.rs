//! As on a kernel before 5.18, which drops `IFA_PROTO`. A preloaded library hides that attribute from this one.

use std::process::Command;

use extip_lab::*;

#[scenario]
fn addresses_are_served_adopted_moved_and_cleaned_up_by_their_metric_alone() {
    let (ours, replaced, foreign) = ([v4(50), v6(0x50)], [v4(51), v6(0x51)], [v4(52), v6(0x52)]);
    let lab = Lab::builder(2).without_agents().start();
    let (n1, n2, library) = (lab.node(1), lab.node(2), lab.path("without_ifa_proto.so"));
    let source = repository().join("integration/tests/scenarios/without_ifa_proto.rs");
    run(Command::new("rustc").args(["--edition=2024", "--crate-type=cdylib", "-o"]).arg(&library).arg(source), "");
    let extip = |node: &Node| {
        let mut command = node.agent().command(extip_binary());
        command.env("LD_PRELOAD", &library);
        command
    };
    let start = |node: &Node| {
        node.agent().spawn_command(&mut extip(node));
        node.agent().wait_until_ready();
    };
    let has = |node: &Node, addresses: [_; 2]| addresses.map(|address| node.address(address).is_some());
    foreign.iter().for_each(|address| n1.add_address(address));
    start(n1);
    lab.service("web").external_ips([ours, replaced, foreign].concat()).apply();
    lab.client().eventually_reaches([ours, replaced].concat());
    assert!(n1.held().is_empty(), "IFA_PROTO reached the kernel; is the binary static?");
    start(n2);
    lab.settle();

    let recorder = lab.record();
    n1.ip("address replace 198.51.100.51/32 dev eth0\naddress replace 2001:db8::51/128 dev eth0 nodad");
    n1.agent().kill();
    start(n1);
    n1.agent().eventually_logs(&["with 2 of its addresses already in place"]);
    lab.settle();
    recorder.assert_untouched(ours);

    n1.annotate("extip.io/drain", "true");
    eventually_eq("the addresses of n1 and n2", [[false; 2], [true; 2]], || [has(n1, ours), has(n2, ours)]);
    lab.client().eventually_reaches(ours);
    for node in lab.nodes() {
        node.agent().stop();
        run(extip(node).arg("cleanup"), "");
    }
    assert_eq!([has(n2, ours), has(n1, replaced), has(n1, foreign)], [[false; 2], [true; 2], [true; 2]]);
}
