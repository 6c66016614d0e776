//! Reads rtnetlink messages in place, without allocating for an address: a dump may hold 16,000.

use std::net::IpAddr;

use netlink_packet_route::{
    address::{AddressHeader, AddressHeaderFlags},
    link::{LinkFlags, LinkHeader, LinkLayerType},
};

use super::facts::{Address, DefaultRoute, Event, Interface, Slot};
use crate::{
    model::mac::Mac,
    netlink::{Message, attribute, attributes, text},
};

/// Our number in `IFA_PROTO`.
pub const MARK: u8 = 231;
pub const IFA_PROTO: u16 = 11;
pub const IFLA_INET_CONF: u16 = 1;
pub const PROMOTE_SECONDARIES: u16 = 20;
pub const ROUTE_HEADER: usize = 12;
const ADDRESS_HEADER: usize = 8;
const LINK_HEADER: usize = 16;
const NEXT_HOP_HEADER: usize = 8;
const RTA_VIA: u16 = 18;

pub fn event(message: Message) -> Option<Event> {
    match message.kind {
        libc::RTM_NEWADDR => address(message.payload).map(Event::Address),
        libc::RTM_DELADDR => address(message.payload).map(|address| Event::AddressGone(address.slot)),
        libc::RTM_NEWLINK => interface(message.payload).map(Event::Link),
        libc::RTM_DELLINK => interface(message.payload).map(|link| Event::LinkGone(link.index)),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            is_default_route(message.payload).then_some(Event::DefaultRoutesChanged)
        }
        _ => None,
    }
}

pub fn address(payload: &[u8]) -> Option<Address> {
    let header = AddressHeader::parse(payload).ok()?;
    let (mut local, mut peer, mut marked, mut lifetime) = (None, None, false, None);
    for (kind, value) in attributes(payload.get(ADDRESS_HEADER..)?) {
        match kind {
            libc::IFA_LOCAL => local = ip(value),
            libc::IFA_ADDRESS => peer = ip(value),
            libc::IFA_CACHEINFO => lifetime = value.get(4..).and_then(number).filter(|valid| *valid != u32::MAX),
            IFA_PROTO => marked = value == [MARK],
            _ => {}
        }
    }
    Some(Address {
        slot: Slot { address: local.or(peer)?, prefix: header.prefix_len, link: header.index },
        marked,
        lifetime,
        secondary: header.flags.contains(AddressHeaderFlags::Secondary),
        tentative: header.flags.contains(AddressHeaderFlags::Tentative),
        global: u8::from(header.scope) < libc::RT_SCOPE_LINK,
    })
}

pub fn interface(payload: &[u8]) -> Option<Interface> {
    let header = LinkHeader::parse(payload).ok()?;
    let body = payload.get(LINK_HEADER..)?;
    // Bridges speak of their ports, and Wi-Fi of its scans, in messages of the same type.
    if u8::from(header.interface_family) != 0 || attribute(body, libc::IFLA_MTU).is_none() {
        return None;
    }
    let speaks_arp = header.link_layer_type == LinkLayerType::Ether && !header.flags.contains(LinkFlags::Noarp);
    let mac = attribute(body, libc::IFLA_ADDRESS).and_then(|bytes| bytes.try_into().ok()).map(Mac);
    Some(Interface {
        index: header.index,
        name: String::from_utf8_lossy(text(attribute(body, libc::IFLA_IFNAME)?)).into(),
        mac: mac.filter(|_| speaks_arp),
        loopback: header.flags.contains(LinkFlags::Loopback),
        carrier: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp | LinkFlags::Running),
    })
}

pub fn promotes_secondaries(link: &[u8]) -> Option<bool> {
    let families = attribute(link.get(LINK_HEADER..)?, libc::IFLA_AF_SPEC)?;
    let options = attribute(attribute(families, libc::AF_INET as u16)?, IFLA_INET_CONF)?;
    Some(number(options.get(usize::from(PROMOTE_SECONDARIES - 1) * 4..)?)? != 0)
}

pub fn default_routes(payload: &[u8]) -> Vec<DefaultRoute> {
    let Some(body) = payload.get(ROUTE_HEADER..).filter(|_| is_default_route(payload)) else { return Vec::new() };
    let route = |link, hop: &[u8]| DefaultRoute {
        ipv4: payload.first() == Some(&(libc::AF_INET as u8)),
        metric: attribute(body, libc::RTA_PRIORITY).and_then(number).unwrap_or(0),
        link,
        gateway: attribute(hop, libc::RTA_GATEWAY).or_else(|| attribute(hop, RTA_VIA)?.get(2..)).and_then(ip),
    };
    let mut routes = Vec::from_iter(attribute(body, libc::RTA_OIF).and_then(number).map(|link| route(link, body)));
    let mut hops = attribute(body, libc::RTA_MULTIPATH).unwrap_or_default();
    while let Some(length) = hops.first_chunk().map(|length| usize::from(u16::from_ne_bytes(*length)))
        && let Some(hop) = hops.get(NEXT_HOP_HEADER..length)
        && let Some(link) = hops.get(4..).and_then(number)
    {
        routes.push(route(link, hop));
        hops = hops.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    routes
}

fn is_default_route(payload: &[u8]) -> bool {
    matches!(payload, [_, 0, 0, _, libc::RT_TABLE_MAIN, _, _, libc::RTN_UNICAST, ..])
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes))
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
