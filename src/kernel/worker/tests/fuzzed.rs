//! The decoders of netlink's messages, on damaged ones.

use crate::{
    fuzz,
    kernel::{
        netlink::RawMessage,
        worker::{
            decode::{self, IFA_PROTO, IFLA_INET_CONF},
            mark::PROTOCOL,
            routes::{NextHopObjects, UnicastRoute},
        },
    },
};

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn samples() -> [(u16, Vec<u8>); 3] {
    let address = [
        vec![libc::AF_INET as u8, 32, 0, 0, 2, 0, 0, 0],
        attribute(libc::IFA_LOCAL, &[198, 51, 100, 7]),
        attribute(libc::IFA_CACHEINFO, &[9; 16]),
        attribute(IFA_PROTO, &[PROTOCOL]),
    ];
    let link = [
        vec![0, 0, 1, 0, 2, 0, 0, 0, 0x41, 0, 1, 0, 0, 0, 0, 0],
        attribute(libc::IFLA_MTU, &1500u32.to_ne_bytes()),
        attribute(libc::IFLA_IFNAME, b"eth0\0"),
        attribute(libc::IFLA_ADDRESS, &[2; 6]),
        attribute(libc::IFLA_AF_SPEC, &attribute(libc::AF_INET as u16, &attribute(IFLA_INET_CONF, &[1; 80]))),
    ];
    let hop =
        [&16u16.to_ne_bytes()[..], &[0, 0, 2, 0, 0, 0], &attribute(libc::RTA_GATEWAY, &[198, 51, 100, 1])].concat();
    let route = [
        vec![libc::AF_INET as u8, 0, 0, 0, libc::RT_TABLE_MAIN, 0, 0, libc::RTN_UNICAST, 0, 0, 0, 0],
        attribute(libc::RTA_OIF, &2u32.to_ne_bytes()),
        attribute(libc::RTA_MULTIPATH, &hop.repeat(2)),
    ];
    [(libc::RTM_NEWADDR, address.concat()), (libc::RTM_NEWLINK, link.concat()), (libc::RTM_NEWROUTE, route.concat())]
}

#[test]
fn fuzzed_messages_are_read_or_ignored() {
    let is_notification = |kind, payload: &[u8]| {
        decode::notification(RawMessage { kind, flags: 0, sequence: 0, port: 0, payload }).is_some()
    };
    let (kinds, samples): (Vec<_>, Vec<_>) = samples().into_iter().unzip();
    assert!(kinds.iter().zip(&samples).all(|(kind, sample)| is_notification(*kind, sample)));
    fuzz::run(&samples, |payload| {
        let mut objects = NextHopObjects::default();
        objects.add(payload);
        let routes = UnicastRoute::parse(payload).map(|route| route.for_choosing_a_link(&objects));
        assert!(routes.unwrap_or_default().len() <= payload.len() / 8);
        decode::ipv4_settings(payload);
        kinds.iter().filter(|kind| is_notification(**kind, payload)).count() > 0
    });
}
