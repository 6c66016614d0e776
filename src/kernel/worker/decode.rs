//! Reads rtnetlink messages in place, without allocating for an address: a dump may hold 16,000.

use std::net::IpAddr;

use netlink_packet_route::{
    address::{AddressFlags, AddressHeader, AddressHeaderFlags},
    link::{LinkFlags, LinkHeader, LinkLayerType},
};

use super::{
    facts::{AddressKey, Interface, KernelAddress, Notification},
    mark::Mark,
    routes,
};
use crate::{
    kernel::netlink::{RawMessage, attribute, attributes, text},
    model::mac::Mac,
};

pub const IFA_RT_PRIORITY: u16 = 9;
pub const IFA_PROTO: u16 = 11;
pub const IFLA_INET_CONF: u16 = 1;
pub const PROMOTE_SECONDARIES: u16 = 20;
const ADDRESS_HEADER: usize = 8;
const LINK_HEADER: usize = 16;

pub fn notification(message: RawMessage) -> Option<Notification> {
    match message.kind {
        libc::RTM_NEWADDR => address(message.payload).map(Notification::Address),
        libc::RTM_DELADDR => address(message.payload).map(|address| Notification::AddressGone(address.key)),
        libc::RTM_NEWLINK => interface(message.payload).map(Notification::Link),
        libc::RTM_DELLINK => interface(message.payload).map(|link| Notification::LinkGone(link.index)),
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
            routes::is_of_interest(message.payload).then_some(Notification::RoutesChanged)
        }
        libc::RTM_DELRULE => routes::is_our_rule(message.payload).then_some(Notification::RoutesChanged),
        _ => None,
    }
}

pub fn address(payload: &[u8]) -> Option<KernelAddress> {
    let header = AddressHeader::parse(payload).ok()?;
    let (mut local, mut peer, mut protocol, mut metric, mut lifetime) = (None, None, None, None, None);
    let mut flags = AddressFlags::empty();
    for (kind, value) in attributes(payload.get(ADDRESS_HEADER..)?) {
        match kind {
            libc::IFA_LOCAL => local = ip(value),
            libc::IFA_ADDRESS => peer = ip(value),
            libc::IFA_CACHEINFO => lifetime = value.get(4..).and_then(number).filter(|valid| *valid != u32::MAX),
            libc::IFA_FLAGS => flags = AddressFlags::from_bits_retain(number(value)?),
            IFA_RT_PRIORITY => metric = number(value),
            IFA_PROTO => protocol = value.first().copied(),
            _ => {}
        }
    }
    let address: IpAddr = local.or(peer)?;
    let has_our_flags = flags.contains(AddressFlags::Deprecated)
        && (address.is_ipv4() || flags.contains(AddressFlags::Nodad | AddressFlags::Noprefixroute));
    Some(KernelAddress {
        key: AddressKey { address, prefix: header.prefix_len, link: header.index },
        mark: Mark::read(protocol, metric, has_our_flags),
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
    let (is_ethernet, no_arp) =
        (header.link_layer_type == LinkLayerType::Ether, header.flags.contains(LinkFlags::Noarp));
    // A VRF is a master too, but its links go on receiving their own frames.
    let master_kind = attribute(body, libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_SLAVE_KIND));
    let master = attribute(body, libc::IFLA_MASTER).and_then(number).filter(|_| master_kind.map(text) != Some(b"vrf"));
    let mac = attribute(body, libc::IFLA_ADDRESS).and_then(|bytes| bytes.try_into().ok()).map(Mac);
    Some(Interface {
        index: header.index,
        name: String::from_utf8_lossy(text(attribute(body, libc::IFLA_IFNAME)?)).into(),
        mac: mac.filter(|_| is_ethernet && !no_arp),
        dummy: is_ethernet && no_arp,
        up: header.flags.contains(LinkFlags::Up),
        master,
        loopback: header.flags.contains(LinkFlags::Loopback),
        carrier: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp | LinkFlags::Running),
    })
}

pub fn ipv4_option(link: &[u8], option: u16) -> Option<u32> {
    let families = attribute(link.get(LINK_HEADER..)?, libc::IFLA_AF_SPEC)?;
    let options = attribute(attribute(families, libc::AF_INET as u16)?, IFLA_INET_CONF)?;
    number(options.get(usize::from(option - 1) * 4..)?)
}

pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().map(|bytes| u32::from_ne_bytes(*bytes))
}

pub fn ip(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}
