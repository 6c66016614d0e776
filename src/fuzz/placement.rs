//! One node's placement, fed with whatever the decoders let through, and with as much as it may hold.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use fastrand::Rng;

use super::{pick, run_slow, values};
use crate::{
    leases::format,
    model::{
        frame::{Body, Claim, Frame, Tag},
        limits::ADDRESSES_PER_NODE,
        mac::Mac,
        network::{Link, Network},
        rules::Rules,
        state::State,
    },
    placement::{Action, Config, Event, Mode, Moment, Placement},
    wire::codec,
};

const LINK: u32 = 2;
const OWN_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

/// A node whose kernel does all that it is asked.
struct Node {
    placement: Placement,
    now: Moment,
    bound: BTreeSet<IpAddr>,
}

impl Node {
    fn wanting(addresses: &[IpAddr]) -> Node {
        let config = Config {
            node: "n1".into(),
            mode: Mode::OneNode,
            failover_time: Duration::from_millis(300),
            announce_rate: 1_000_000,
            heartbeat_period: Duration::from_secs(2),
            passive: false,
            broken: None,
        };
        let link = Link {
            index: LINK,
            name: "eth0".into(),
            mac: Some(OWN_MAC),
            carrier: true,
            addresses: vec!["198.51.100.3/24".parse().unwrap(), "2001:db8::3/64".parse().unwrap()],
            default_v4: true,
            ..Link::default()
        };
        let mut node = Node { placement: Placement::new(config), now: Moment::default(), bound: BTreeSet::new() };
        node.tell(Event::Network(Network { links: vec![link] }));
        addresses.iter().for_each(|address| node.tell(Event::Wanted(*address, Ok(Rules::default()))));
        node.tell(Event::Synced);
        node
    }

    fn tell(&mut self, event: Event) {
        self.placement.handle(self.now, event);
    }

    fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        for _ in 0..100_000 {
            self.placement.advance(self.now);
            while let Some(action) = self.placement.next_action() {
                match action {
                    Action::Bind { address, .. } => {
                        self.bound.insert(address);
                        self.tell(Event::Bound(address));
                    }
                    Action::Unbind(address) => _ = self.bound.remove(&address),
                    Action::Send(_, frame) => _ = codec::encode(&frame, None),
                    _ => {}
                }
            }
            match self.placement.due().filter(|due| *due <= end) {
                Some(due) => self.now = self.now.max(due),
                None => return self.now = end,
            }
        }
        panic!("placement never rests");
    }
}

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
            let answer = Body::Answer { address, asker: None };
            let question = Body::Question { source: Some(address), target: address };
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
        let (mut node, mut held_some) = (Node::wanting(&wanted), false);
        for _ in 0..rng.u8(1..80) {
            odd_event(rng, &wanted).into_iter().for_each(|event| node.tell(event));
            node.run_for(Duration::from_millis(*pick(rng, &[0, 0, 1, 20, 20, 150, 1_500])));
            assert!(node.bound.iter().all(|address| wanted.contains(address)), "{:?}", node.bound);
            assert!(format::decode(&format::encode(&node.placement.report())).is_ok());
            held_some |= !node.bound.is_empty();
        }
        ["n2", "n3"].into_iter().for_each(|peer| node.tell(Event::Report(peer.into(), None)));
        node.run_for(Duration::from_secs(60));
        assert_eq!(node.bound, wanted.into(), "{:?}", node.placement.census());
        held_some
    });
}

#[test]
fn a_full_node_refuses_more_by_name_and_takes_them_as_room_is_made() {
    let address = |number| IpAddr::V6(((0x2001_0db8_u128 << 96) + 0x1000 + number as u128).into());
    let wanted = Vec::from_iter((0..ADDRESSES_PER_NODE + 5).map(address));
    let mut node = Node::wanting(&wanted);
    node.run_for(Duration::from_secs(4));
    assert_eq!(node.placement.census(), [(State::Held, ADDRESSES_PER_NODE), (State::TooMany, 5)].into());
    assert_eq!(node.bound.len(), ADDRESSES_PER_NODE);

    node.bound.clone().into_iter().take(3).for_each(|address| node.tell(Event::Unwanted(address)));
    node.run_for(Duration::from_millis(500));
    assert_eq!(node.placement.census(), [(State::Held, ADDRESSES_PER_NODE), (State::TooMany, 2)].into());
}
