//! Rules that random faults seldom reach, each shown on one node beside a scripted peer.

use std::{sync::Arc, time::Duration};

use super::{
    Config, Event, Mode,
    fixtures::{self, ADDRESS, LINK, OWN_MAC, PEER_MAC, TestNode},
};
use crate::model::{
    frame::{Body, Claim, Frame, Tag},
    mac::Mac,
    network::{Link, Network},
    node::Node,
    report::Status,
    state::{Cause, State},
};

const MOMENT: Duration = Duration::from_millis(20);
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn new_addresses_share_a_report() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    let mut reports = Vec::new();
    for step in 0..500 {
        if step < 200 {
            node.want([198, 51, 100, 50 + step as u8].into());
        }
        node.run_for(Duration::from_millis(5));
        if node.placement.report_due().is_some_and(|due| due <= node.now) {
            reports.push(node.placement.report().entries().len());
        }
    }
    assert!(reports.len() <= 4 && reports.last() == Some(&200), "{reports:?}");
}

#[test]
fn long_selectors_leave_reviews_to_the_next_turn() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    let selector = format!("zone in ({})", ["a"; 1_023].join(",")).parse().unwrap();
    let rules = crate::model::rules::Rules { selectors: vec![selector], ..Default::default() };
    (0..200).for_each(|host| node.tell(Event::Wanted(fixtures::v4(50 + host), Ok(rules.clone()))));
    let mut reviews = Vec::new();
    while node.placement.due() == Some(node.now) {
        node.placement.advance(node.now);
        let actions = std::iter::from_fn(|| node.placement.next_action());
        reviews.push(actions.filter(|action| matches!(action, super::Action::Changed { .. })).count());
    }
    assert!(reviews.iter().all(|count| *count <= 64) && reviews.iter().sum::<usize>() == 200, "{reviews:?}");
}

#[test]
fn an_offer_does_not_wait_with_new_addresses() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    node.placement.report();
    node.want(ADDRESS);
    node.run_for(MOMENT * 4);
    assert!(node.bound.contains(&ADDRESS) && node.placement.report_due() > Some(node.now));

    peer_reports(&mut node, None);
    node.run_for(Duration::ZERO);
    restrict(&mut node, State::Drained);

    assert!(node.placement.report_due().is_some_and(|due| due <= node.now));
    assert_eq!(node.placement.report().get(ADDRESS).unwrap().status.state, State::Offered);
}

#[test]
fn a_new_address_that_cannot_be_announced_is_reported_at_once() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    node.tell(Event::Network(Network {
        links: vec![Link { mac: None, ..fixtures::link(OWN_MAC, 3) }],
        ..Network::default()
    }));
    node.placement.report();

    node.want(ADDRESS);
    node.run_for(MOMENT);

    assert!(node.bound.contains(&ADDRESS) && node.placement.report_due().is_some_and(|due| due <= node.now));
}

#[test]
fn an_address_that_a_peer_has_only_announced_is_not_taken_for_that_nodes_own() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[ADDRESS]);
    peer_reports(&mut node, None);
    assert!(!node.placement.view().is_mistaken_by("n2", ADDRESS));

    let (body, tag) = (Body::Announcement { address: ADDRESS }, Some(Tag::Claim(Claim { term: 1, cut_off: false })));
    node.tell(Event::Heard(LINK, Frame { from: PEER_MAC, to: Mac::BROADCAST, body, tag, node: None }));

    assert!(node.placement.view().is_mistaken_by("n2", ADDRESS));
}

#[test]
fn a_reply_that_was_on_its_way_as_the_link_was_cut_does_not_show_that_a_foreign_host_has_left() {
    let (gateway, foreign_host) = (fixtures::v4(1), Mac([2, 0, 0, 0, 0, 9]));
    let reply = |from, address| {
        let body = Body::Reply { address, requester: None };
        Event::Heard(LINK, Frame { from, to: OWN_MAC, body, tag: None, node: None })
    };
    let probes = |node: &TestNode| {
        node.sent.iter().filter(|frame| frame.body == Body::Request { source: None, target: ADDRESS }).count()
    };
    for (probes_before_reply, is_bound) in [(1, false), (2, false), (4, true)] {
        let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[ADDRESS]);
        node.tell(Event::Network(fixtures::network(Link { gateways: vec![gateway], ..fixtures::link(OWN_MAC, 3) })));
        node.run_for(MOMENT);
        node.tell(reply(foreign_host, ADDRESS));
        node.run_for(SECOND);
        node.sent.clear();

        while probes(&node) < probes_before_reply {
            node.run_for(Duration::from_millis(1));
        }
        node.run_for(Duration::from_millis(1));
        node.tell(reply(PEER_MAC, gateway));
        node.run_for(SECOND);

        assert_eq!(node.bound.contains(&ADDRESS), is_bound, "after {probes_before_reply} probes");
    }
}

#[test]
fn a_node_that_wakes_after_its_address_expired_does_not_fight_the_new_holder() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    peer_reports(&mut node, None);
    node.tell(Event::Found { address: ADDRESS, link: LINK, expires: true });
    node.want(ADDRESS);
    node.run_for(MOMENT);
    assert_eq!(node.placement.view().binding(ADDRESS), Some((LINK, true)));
    node.sent.clear();

    node.tell(Event::Expired);
    for claim in [Claim { term: 5, cut_off: true }, Claim { term: 6, cut_off: false }] {
        let (body, tag) = (Body::Announcement { address: ADDRESS }, Some(Tag::Claim(claim)));
        node.tell(Event::Heard(LINK, Frame { from: PEER_MAC, to: Mac::BROADCAST, body, tag, node: None }));
        node.run_for(Duration::ZERO);
    }
    node.run_for(MOMENT);

    assert_eq!(node.placement.view().binding(ADDRESS), None);
    assert!(!node.sent.iter().any(|frame| matches!(frame.tag, Some(Tag::Claim(_)))), "{:?}", node.sent);
}

#[test]
fn a_restricted_node_takes_only_an_offer_that_cannot_wait() {
    for (cause, taken) in [(Cause::Preferred, false), (Cause::Rebalanced, false), (Cause::Drained, true)] {
        let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
        restrict(&mut node, State::Cordoned);
        let offer = Status { cause: Some(cause), detail: Some("n1".into()), ..Status::of(State::Offered) };
        peer_reports(&mut node, Some(offer));

        node.want(ADDRESS);
        node.run_for(MOMENT);

        assert_eq!(node.bound.contains(&ADDRESS), taken, "{cause}");
    }
}

#[test]
fn a_node_that_is_shutting_down_takes_no_offer() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[]);
    let own = Node { name: "n1".into(), is_shutting_down: true, ..Node::default() };
    node.tell(Event::Node("n1".into(), Some(own.into())));
    let offer = Status { cause: Some(Cause::Drained), detail: Some("n1".into()), ..Status::of(State::Offered) };
    peer_reports(&mut node, Some(offer));

    node.want(ADDRESS);
    node.run_for(SECOND);

    assert!(node.bound.is_empty());
}

#[test]
fn where_every_node_holds_a_drained_one_withdraws_only_once_another_has_the_address() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::EveryNode), &[ADDRESS]);
    node.run_for(SECOND);
    peer_reports(&mut node, None);
    restrict(&mut node, State::Drained);
    node.run_for(SECOND);
    assert!(node.bound.contains(&ADDRESS));

    peer_reports(&mut node, Some(Status { every_node: true, ..Status::of(State::Held) }));
    node.run_for(MOMENT);

    assert!(node.bound.is_empty());
}

#[test]
fn replies_to_peers_do_not_use_up_a_low_announce_rate() {
    let mut node = TestNode::wanting(Config { announce_rate: 10, ..Config::for_tests(Mode::OneNode) }, &[ADDRESS]);
    let request = Body::Request { source: None, target: [198, 51, 100, 3].into() };
    for _ in 0..50 {
        node.tell(Event::Heard(
            LINK,
            Frame { from: PEER_MAC, to: OWN_MAC, body: request, tag: Some(Tag::Agent), node: None },
        ));
        node.run_for(MOMENT);
    }

    assert_eq!(node.sent.iter().filter(|frame| matches!(frame.body, Body::Reply { .. })).count(), 50);
    assert!(node.sent.iter().any(|frame| frame.body == Body::Announcement { address: ADDRESS }));
}

#[test]
fn an_address_stays_provisional_while_its_last_probe_waits_in_the_pacer() {
    let mut node = TestNode::wanting(Config { announce_rate: 10, ..Config::for_tests(Mode::OneNode) }, &[ADDRESS]);
    node.run_for(SECOND * 2);
    (0..40).for_each(|host| node.want(fixtures::v4(100 + host)));
    node.sent.clear();
    let probe_has_left = (0..10_000).any(|_| {
        assert!(node.bound.contains(&ADDRESS));
        node.run_for(MOMENT);
        node.sent.iter().any(|frame| frame.body == Body::Request { source: None, target: ADDRESS })
    });
    assert!(probe_has_left && node.bound.contains(&ADDRESS));

    let (from, body) = (Mac([2, 0, 0, 0, 0, 9]), Body::Reply { address: ADDRESS, requester: None });
    node.tell(Event::Heard(LINK, Frame { from, to: OWN_MAC, body, tag: None, node: None }));
    node.run_for(MOMENT);

    assert!(!node.bound.contains(&ADDRESS));
}

#[test]
fn a_foreign_host_that_keeps_sending_from_a_provisional_address_is_asked_whether_it_has_it() {
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &[ADDRESS]);
    node.run_for(SECOND);
    node.sent.clear();

    for _ in 0..20 {
        let (from, body) = (Mac([2, 0, 0, 0, 0, 9]), Body::Announcement { address: ADDRESS });
        node.tell(Event::Heard(LINK, Frame { from, to: Mac::BROADCAST, body, tag: None, node: None }));
        node.run_for(SECOND / 2);
    }

    assert!(node.sent.iter().any(|frame| frame.body == Body::Request { source: None, target: ADDRESS }));
}

fn restrict(node: &mut TestNode, restriction: State) {
    let object = Node { name: "n1".into(), restriction: Some(restriction), ..Node::default() };
    node.tell(Event::Node(object.name.clone(), Some(Arc::new(object))));
    node.run_for(Duration::ZERO);
}

/// `status` is what it says of `ADDRESS`.
fn peer_reports(node: &mut TestNode, status: Option<Status>) {
    node.tell(Event::Report("n2".into(), Some(fixtures::peer_report(status))));
}
