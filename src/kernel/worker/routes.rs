//! Reads the routes that say which link an address belongs on: default routes, and subnets without a next hop.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnetwork::IpNetwork;
use netlink_packet_route::route::{RouteFlags, RouteHeader};

use super::{
    decode::{ip, number},
    facts::LinkRoute,
    mark::PROTOCOL,
};
use crate::{
    kernel::netlink::attribute,
    model::{
        address::is_reserved,
        network::{LinkIndex, host_bits},
    },
};

pub const ROUTE_HEADER: usize = 12;
pub const RTM_GETNEXTHOP: u16 = 106;
/// The length of both `rtnexthop` and `nhmsg`.
pub const NEXT_HOP_HEADER: usize = 8;
const RTA_VIA: u16 = 18;
const RTA_NH_ID: u16 = 30;
const FRA_PROTOCOL: u16 = 21;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
const GROUP_ENTRY: usize = 8;

/// A unicast route as the kernel sends it.
pub struct UnicastRoute<'a> {
    pub destination: IpNetwork,
    pub table: u32,
    pub protocol: u8,
    body: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct NextHop {
    pub link: LinkIndex,
    pub gateway: Option<IpAddr>,
}

/// The objects of `ip nexthop`. With `nexthop_compat_mode=0`, a route names only one of these.
#[derive(Default)]
pub struct NextHopObjects {
    hops: BTreeMap<u32, NextHop>,
    groups: BTreeMap<u32, Vec<u32>>,
}

/// Whether a change of this route could change the choice of a link, or has touched a route of ours.
pub fn is_of_interest(payload: &[u8]) -> bool {
    UnicastRoute::parse(payload).is_some_and(|route| {
        route.protocol == PROTOCOL
            || route.needs_objects()
            || !route.for_choosing_a_link(&NextHopObjects::default()).is_empty()
    })
}

/// A rule's header is as long as a route's.
pub fn is_our_rule(payload: &[u8]) -> bool {
    payload.get(ROUTE_HEADER..).and_then(|body| attribute(body, FRA_PROTOCOL)) == Some(&[PROTOCOL])
}

impl<'a> UnicastRoute<'a> {
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let (header, body) = (RouteHeader::parse(payload).ok()?, payload.get(ROUTE_HEADER..)?);
        let unspecified: IpAddr = match i32::from(u8::from(header.address_family)) {
            libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
            libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        // Before Linux 4.20 a dump ignores its filter, and includes cached routes.
        if u8::from(header.kind) != libc::RTN_UNICAST || header.flags.contains(RouteFlags::Cloned) {
            return None;
        }
        let address = attribute(body, libc::RTA_DST).and_then(ip).unwrap_or(unspecified);
        Some(UnicastRoute {
            destination: IpNetwork::new(address, header.destination_prefix_length).ok()?,
            table: attribute(body, libc::RTA_TABLE).and_then(number).unwrap_or(header.table.into()),
            protocol: header.protocol.into(),
            body,
        })
    }

    /// The next hops that the message itself spells out.
    pub fn next_hops(&self) -> Vec<NextHop> {
        let hop = |link, attributes: &[u8]| {
            let gateway = attribute(attributes, libc::RTA_GATEWAY).or_else(|| attribute(attributes, RTA_VIA)?.get(2..));
            NextHop { link, gateway: gateway.and_then(ip) }
        };
        let only = attribute(self.body, libc::RTA_OIF).and_then(number);
        let mut hops = Vec::from_iter(only.map(|link| hop(link, self.body)));
        let mut rest = attribute(self.body, libc::RTA_MULTIPATH).unwrap_or_default();
        while let Some(length) = rest.first_chunk().map(|length| usize::from(u16::from_ne_bytes(*length)))
            && let Some(attributes) = rest.get(NEXT_HOP_HEADER..length)
            && let Some(link) = rest.get(4..).and_then(number)
        {
            hops.push(hop(link, attributes));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        hops
    }

    pub fn needs_objects(&self) -> bool {
        self.object().is_some() && (self.is_default() || self.is_subnet()) && self.next_hops().is_empty()
    }

    pub fn for_choosing_a_link(&self, objects: &NextHopObjects) -> Vec<LinkRoute> {
        let hops =
            self.object().filter(|_| self.needs_objects()).map_or_else(|| self.next_hops(), |id| objects.get(id));
        let metric = attribute(self.body, libc::RTA_PRIORITY).and_then(number).unwrap_or(0);
        (hops.into_iter())
            .filter(|hop| self.is_default() || (self.is_subnet() && hop.gateway.is_none()))
            .map(|NextHop { link, gateway }| LinkRoute { destination: self.destination, metric, link, gateway })
            .collect()
    }

    fn object(&self) -> Option<u32> {
        attribute(self.body, RTA_NH_ID).and_then(number)
    }

    fn is_default(&self) -> bool {
        self.destination.prefix() == 0 && self.table == u32::from(libc::RT_TABLE_MAIN)
    }

    /// A route to one or two hosts is most likely a pod's. The kernel's own IPv4 routes only repeat an address.
    fn is_subnet(&self) -> bool {
        let repeats_address = self.destination.is_ipv4() && self.protocol == libc::RTPROT_KERNEL;
        let is_wide = host_bits(self.destination) > 1 && self.destination.prefix() > 0;
        is_wide && !repeats_address && self.protocol != PROTOCOL && !is_reserved(self.destination.ip())
    }
}

impl NextHopObjects {
    /// Takes in one message of a dump.
    pub fn add(&mut self, payload: &[u8]) {
        let body = payload.get(NEXT_HOP_HEADER..).unwrap_or_default();
        let Some(id) = attribute(body, NHA_ID).and_then(number) else { return };
        if let Some(link) = attribute(body, NHA_OIF).and_then(number) {
            self.hops.insert(id, NextHop { link, gateway: attribute(body, NHA_GATEWAY).and_then(ip) });
        } else if let Some(members) = attribute(body, NHA_GROUP) {
            self.groups.insert(id, members.chunks(GROUP_ENTRY).filter_map(number).collect());
        }
    }

    fn get(&self, id: u32) -> Vec<NextHop> {
        let members = self.groups.get(&id).map_or(std::slice::from_ref(&id), Vec::as_slice);
        members.iter().filter_map(|id| self.hops.get(id).copied()).collect()
    }
}
