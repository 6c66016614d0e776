//! One node's placement, fed with whatever the decoders let through, and with as much as it may hold.

use std::{net::IpAddr, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{pick, run_slow, values};
use crate::{
    kernel::packet::codec,
    kubernetes::leases::format,
    model::{
        frame::{Body, Claim, Frame, Tag},
        limits::ADDRESSES_PER_NODE,
        mac::Mac,
        state::State,
    },
    placement::{
        Config, Event, Mode,
        fixtures::{LINK, OWN_MAC, TestNode},
    },
};

fn odd_event(rng: &mut Rng, addresses: &[IpAddr]) -> Option<Event> {
    let (peer, address) = (*pick(rng, &["n1", "n2", "n2", "n3"]), *pick(rng, addresses));
    Some(match rng.u8(..12) {
        0..3 => Event::Report(peer.into(), format::decode(&super::json(rng, &values::report())).ok().map(Arc::new)),
        3 => Event::Heartbeat(peer.into(), Duration::from_secs(*pick(rng, &[0, 1, 6, 1 << 31]))),
        4 => Event::Moves(format::decode_moves(&super::text(rng, "198.51.100.7=n2,2001:db8::7=n1"))),
        5..8 => Event::Heard(LINK, codec::decode(&values::frame_bytes(rng))?),
        // Edge values that damage alone would seldom reach.
        _ => {
            let claim = Claim { term: *pick(rng, &[0, 1, u32::MAX - 1, u32::MAX]), cut_off: rng.bool() };
            let answer = Body::Reply { address, requester: None };
            let question = Body::Request { source: Some(address), target: address };
            let frame = Frame {
                from: *pick(rng, &[codec::tests::samples()[0].from, OWN_MAC, Mac::BROADCAST, Mac::default()]),
                to: *pick(rng, &[OWN_MAC, Mac::BROADCAST]),
                body: *pick(rng, &[Body::Announcement { address }, answer, question, Body::EchoReply]),
                tag: *pick(rng, &[None, Some(Tag::Agent), Some(Tag::Yielded), Some(Tag::Claim(claim))]),
            };
            Event::Heard(LINK, frame)
        }
    })
}

#[test]
fn a_node_binds_only_what_is_wanted_and_serves_it_all_once_the_noise_ends() {
    let wanted = ["198.51.100.7", "198.51.100.9", "2001:db8::7"].map(|address| address.parse().unwrap());
    run_slow(40, |rng| {
        let (mut node, mut held_some) = (TestNode::wanting(Config::for_tests(Mode::OneNode), &wanted), false);
        for _ in 0..rng.u8(1..80) {
            odd_event(rng, &wanted).into_iter().for_each(|event| node.tell(event));
            node.run_for(Duration::from_millis(*pick(rng, &[0, 0, 1, 20, 20, 150, 1_500])));
            assert!(node.bound.iter().all(|address| wanted.contains(address)), "{:?}", node.bound);
            assert!(format::decode(&format::encode(&node.placement.report())).is_ok());
            node.sent.drain(..).for_each(|frame| _ = codec::encode(&frame, None));
            held_some |= !node.bound.is_empty();
        }
        ["n2", "n3"].into_iter().for_each(|peer| node.tell(Event::Report(peer.into(), None)));
        // Peers are forgotten once they have also missed renewals.
        (0..31).for_each(|_| node.tell(Event::Heartbeat("n1".into(), Duration::ZERO)));
        node.run_for(Duration::from_secs(60));
        assert_eq!(node.bound, wanted.into(), "{:?}", node.placement.view().count_by_state());
        held_some
    });
}

#[test]
fn a_full_node_refuses_more_by_name_and_takes_them_as_room_is_made() {
    let address = |number| IpAddr::V6(((0x2001_0db8_u128 << 96) + 0x1000 + number as u128).into());
    let wanted = Vec::from_iter((0..ADDRESSES_PER_NODE + 5).map(address));
    let mut node = TestNode::wanting(Config::for_tests(Mode::OneNode), &wanted);
    node.run_for(Duration::from_secs(4));
    assert_eq!(node.placement.view().count_by_state(), [(State::Held, ADDRESSES_PER_NODE), (State::TooMany, 5)].into());
    assert_eq!(node.bound.len(), ADDRESSES_PER_NODE);

    node.bound.clone().into_iter().take(3).for_each(|address| node.tell(Event::Unwanted(address)));
    node.run_for(Duration::from_millis(500));
    assert_eq!(node.placement.view().count_by_state(), [(State::Held, ADDRESSES_PER_NODE), (State::TooMany, 2)].into());
}
