//! Rules that random faults seldom reach, each shown on one node beside a scripted peer.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use super::{
    Config, Event, Mode,
    rig::{self, LINK, OWN_MAC, Rig},
};
use crate::model::{
    frame::{Body, Claim, Frame, Tag},
    mac::Mac,
    network::{Link, Network},
    node::Node,
    report::{Entry, Profile, ReportBuilder, Status},
    state::{Cause, State},
};

const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 7));
const PEER_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
const MOMENT: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn new_addresses_share_a_report() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[]);
    let mut reports = Vec::new();
    for step in 0..500 {
        if step < 200 {
            rig.want([198, 51, 100, 50 + step as u8].into());
        }
        rig.run_for(Duration::from_millis(5));
        if rig.placement.report_due().is_some_and(|due| due <= rig.now) {
            reports.push(rig.placement.report().entries().len());
        }
    }
    assert!(reports.len() <= 4 && reports.last() == Some(&200), "{reports:?}");
}

#[test]
fn an_offer_does_not_wait_with_new_addresses() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[]);
    rig.placement.report();
    rig.want(ADDRESS);
    rig.run_for(MOMENT * 4);
    assert!(rig.bound.contains(&ADDRESS) && rig.placement.report_due() > Some(rig.now));

    peer_reports(&mut rig, None);
    rig.run_for(Duration::ZERO);
    hinder(&mut rig, State::Drained);

    assert!(rig.placement.report_due().is_some_and(|due| due <= rig.now));
    assert_eq!(rig.placement.report().get(ADDRESS).unwrap().status.state, State::Offered);
}

#[test]
fn a_new_address_that_cannot_be_announced_is_reported_at_once() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[]);
    rig.tell(Event::Network(Network {
        links: vec![Link { mac: None, ..rig::link(OWN_MAC, 3) }],
        ..Network::default()
    }));
    rig.placement.report();

    rig.want(ADDRESS);
    rig.run_for(MOMENT);

    assert!(rig.bound.contains(&ADDRESS) && rig.placement.report_due().is_some_and(|due| due <= rig.now));
}

#[test]
fn an_address_that_a_peer_has_only_announced_is_not_taken_for_that_nodes_own() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[ADDRESS]);
    peer_reports(&mut rig, None);
    assert!(!rig.placement.is_mistaken_by("n2", ADDRESS));

    let (body, tag) = (Body::Announcement { address: ADDRESS }, Some(Tag::Claim(Claim { term: 1, cut_off: false })));
    rig.tell(Event::Heard(LINK, Frame { from: PEER_MAC, to: Mac::BROADCAST, body, tag }));

    assert!(rig.placement.is_mistaken_by("n2", ADDRESS));
}

#[test]
fn a_node_that_wakes_after_its_address_expired_does_not_fight_the_new_holder() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[]);
    peer_reports(&mut rig, None);
    rig.tell(Event::Found { address: ADDRESS, link: LINK, expires: true });
    rig.want(ADDRESS);
    rig.run_for(MOMENT);
    assert_eq!(rig.placement.binding(ADDRESS), Some((LINK, true)));
    rig.sent.clear();

    rig.tell(Event::Expired);
    for claim in [Claim { term: 5, cut_off: true }, Claim { term: 6, cut_off: false }] {
        let (body, tag) = (Body::Announcement { address: ADDRESS }, Some(Tag::Claim(claim)));
        rig.tell(Event::Heard(LINK, Frame { from: PEER_MAC, to: Mac::BROADCAST, body, tag }));
        rig.run_for(Duration::ZERO);
    }
    rig.run_for(MOMENT);

    assert_eq!(rig.placement.binding(ADDRESS), None);
    assert!(!rig.sent.iter().any(|frame| matches!(frame.tag, Some(Tag::Claim(_)))), "{:?}", rig.sent);
}

#[test]
fn a_hindered_node_takes_only_an_offer_that_cannot_wait() {
    for (cause, taken) in [(Cause::Preferred, false), (Cause::Rebalanced, false), (Cause::Drained, true)] {
        let mut rig = Rig::wanting(Config::for_tests(Mode::OneNode), &[]);
        hinder(&mut rig, State::Cordoned);
        let offer = Status { cause: Some(cause), detail: Some("n1".into()), ..Status::of(State::Offered) };
        peer_reports(&mut rig, Some(offer));

        rig.want(ADDRESS);
        rig.run_for(MOMENT);

        assert_eq!(rig.bound.contains(&ADDRESS), taken, "{cause}");
    }
}

#[test]
fn where_every_node_holds_a_drained_one_withdraws_only_once_another_has_the_address() {
    let mut rig = Rig::wanting(Config::for_tests(Mode::EveryNode), &[ADDRESS]);
    rig.run_for(SECOND);
    peer_reports(&mut rig, None);
    hinder(&mut rig, State::Drained);
    rig.run_for(SECOND);
    assert!(rig.bound.contains(&ADDRESS));

    peer_reports(&mut rig, Some(Status { every_node: true, ..Status::of(State::Held) }));
    rig.run_for(MOMENT);

    assert!(rig.bound.is_empty());
}

#[test]
fn answers_to_peers_do_not_use_up_a_low_announce_rate() {
    let mut rig = Rig::wanting(Config { announce_rate: 10, ..Config::for_tests(Mode::OneNode) }, &[ADDRESS]);
    let question = Body::Request { source: None, target: [198, 51, 100, 3].into() };
    for _ in 0..50 {
        rig.tell(Event::Heard(LINK, Frame { from: PEER_MAC, to: OWN_MAC, body: question, tag: Some(Tag::Agent) }));
        rig.run_for(MOMENT);
    }

    assert_eq!(rig.sent.iter().filter(|frame| matches!(frame.body, Body::Reply { .. })).count(), 50);
    assert!(rig.sent.iter().any(|frame| frame.body == Body::Announcement { address: ADDRESS }));
}

fn hinder(rig: &mut Rig, restriction: State) {
    let node = Node { name: "n1".into(), restriction: Some(restriction), ..Node::default() };
    rig.tell(Event::Node(node.name.clone(), Some(Arc::new(node))));
    rig.run_for(Duration::ZERO);
}

/// `status` is what it says of `ADDRESS`.
fn peer_reports(rig: &mut Rig, status: Option<Status>) {
    let mut builder = ReportBuilder::default();
    status.iter().for_each(|status| builder.add(Entry { address: ADDRESS, status, term: 1, since: 0 }));
    let report = builder.finish(Profile { links: vec![rig::link(PEER_MAC, 4)], ..Profile::default() });
    rig.tell(Event::Report("n2".into(), Some(Arc::new(report))));
}
