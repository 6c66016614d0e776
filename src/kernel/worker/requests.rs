//! The rtnetlink requests that we make. docs/kernel.md gives the reason for each attribute.

use std::io;

use netlink_packet_route::{
    AddressFamily,
    address::{AddressAttribute, AddressFlags, AddressMessage, AddressScope, CacheInfo},
    link::LinkHeader,
    route::{RouteHeader, RouteType},
};
use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE},
    sys::protocols::NETLINK_ROUTE,
};
use socket2::SockFilter;

use super::{
    decode::{self, IFA_RT_PRIORITY, IFLA_INET_CONF, PROMOTE_SECONDARIES},
    facts::{AddressChange, AddressKey, AddressOptions, ChangeResult, Interface, KernelAddress, LinkRoute},
    mark::{METRIC, PROTOCOL},
    routes::{NEXT_HOP_HEADER, NextHopObjects, ROUTE_HEADER, RTM_GETNEXTHOP, UnicastRoute},
};
use crate::{
    kernel::netlink::{NetlinkRequest, Socket},
    model::network::LinkIndex,
};

const RTNH_F_ONLINK: u32 = 4;

pub struct RouteSocket {
    pub socket: Socket,
}

/// A socket that hears of links, addresses and the routes that may concern us.
pub fn listen() -> io::Result<Socket> {
    let groups = [
        libc::RTNLGRP_LINK,
        libc::RTNLGRP_IPV4_IFADDR,
        libc::RTNLGRP_IPV6_IFADDR,
        libc::RTNLGRP_IPV4_ROUTE,
        libc::RTNLGRP_IPV6_ROUTE,
        libc::RTNLGRP_IPV4_RULE,
        libc::RTNLGRP_IPV6_RULE,
    ];
    let listener = Socket::subscribe(NETLINK_ROUTE, &groups)?;
    // A CNI or a routing daemon changes routes all day. Those to single hosts, and IPv4 ones by a next hop,
    // must not wake us.
    let load = |size: u32, offset| SockFilter::new((libc::BPF_LD | libc::BPF_ABS | size) as u16, 0, 0, offset);
    let skip = |test: u32, value: u32, yes, no| SockFilter::new((libc::BPF_JMP | test) as u16, yes, no, value);
    let keep = |bytes| SockFilter::new(libc::BPF_RET as u16, 0, 0, bytes);
    let (message_type, family, destination_length, scope) = (4, 16, 17, 22);
    let (equals, exceeds) = (libc::BPF_JEQ, libc::BPF_JGT);
    listener.attach_filter(&[
        load(libc::BPF_H, message_type),
        skip(equals, libc::RTM_NEWROUTE.to_be().into(), 1, 0),
        skip(equals, libc::RTM_DELROUTE.to_be().into(), 0, 9),
        load(libc::BPF_B, destination_length),
        skip(equals, 0, 7, 0),
        skip(equals, 128, 7, 0),
        load(libc::BPF_B, family),
        skip(equals, libc::AF_INET6 as u32, 4, 0),
        load(libc::BPF_B, destination_length),
        skip(exceeds, 31, 3, 0),
        load(libc::BPF_B, scope),
        skip(equals, libc::RT_SCOPE_LINK.into(), 0, 1),
        keep(u32::MAX),
        keep(0),
    ])?;
    Ok(listener)
}

impl RouteSocket {
    pub fn open() -> io::Result<RouteSocket> {
        Ok(RouteSocket { socket: Socket::open(NETLINK_ROUTE)? })
    }

    /// Asks for no address on no link, with an empty attribute. A kernel that knows the attribute objects to
    /// its length; an older one overlooks it, and objects to the rest.
    pub fn knows_attribute(&mut self, kind: u16) -> io::Result<bool> {
        let mut nothing = AddressMessage::default();
        nothing.header.family = AddressFamily::Inet;
        let mut request = NetlinkRequest::new(libc::RTM_NEWADDR, NLM_F_ACK | NLM_F_EXCL, &nothing);
        request.put(kind, &[]);
        match self.socket.execute(request) {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => Ok(true),
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENODEV)) => Err(error),
            _ => Ok(false),
        }
    }

    pub fn interfaces(&mut self) -> io::Result<Vec<Interface>> {
        let mut interfaces = Vec::new();
        let request = NetlinkRequest::new(libc::RTM_GETLINK, NLM_F_DUMP, &LinkHeader::default());
        self.socket.query(request, |reply| interfaces.extend(decode::interface(reply.payload)))?;
        Ok(interfaces)
    }

    /// Streams every address, each link's in the kernel's order.
    pub fn addresses(&mut self, mut each: impl FnMut(KernelAddress)) -> io::Result<()> {
        let request = NetlinkRequest::new(libc::RTM_GETADDR, NLM_F_DUMP, &AddressMessage::default());
        self.socket.query(request, |reply| decode::address(reply.payload).into_iter().for_each(&mut each))
    }

    /// The routes that decide which link an address belongs on, each with its message.
    pub fn routes(&mut self) -> io::Result<Vec<(LinkRoute, Vec<u8>)>> {
        let mut objects = None;
        loop {
            let (mut routes, mut needs_objects) = (Vec::new(), false);
            self.each_route(|route, bytes| {
                needs_objects |= route.needs_objects();
                let hops = route.for_choosing_a_link(objects.as_ref().unwrap_or(&NextHopObjects::default()));
                routes.extend(hops.into_iter().map(|hop| (hop, bytes.to_vec())));
            })?;
            if !needs_objects || objects.is_some() {
                return Ok(routes);
            }
            let (found, mut request) = (objects.insert(NextHopObjects::default()), NetlinkRequest::default());
            request.message(RTM_GETNEXTHOP, NLM_F_DUMP, &[0; NEXT_HOP_HEADER]);
            self.socket.query(request, |reply| found.add(reply.payload))?;
        }
    }

    /// Streams the unicast routes of every table, each with its bytes.
    pub fn each_route(&mut self, mut each: impl FnMut(UnicastRoute, &[u8])) -> io::Result<()> {
        for (address_family, ipv4) in [(AddressFamily::Inet, true), (AddressFamily::Inet6, false)] {
            let filter = RouteHeader { address_family, table: 0, kind: RouteType::Unicast, ..RouteHeader::default() };
            let dump = self.socket.query(NetlinkRequest::new(libc::RTM_GETROUTE, NLM_F_DUMP, &filter), |reply| {
                // A kernel without IPv6 answers for every family that it has.
                if let Some(route) = UnicastRoute::parse(reply.payload).filter(|it| it.destination.is_ipv4() == ipv4) {
                    each(route, reply.payload);
                }
            });
            match dump {
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP)) => {}
                other => other?,
            }
        }
        Ok(())
    }

    pub fn apply(&mut self, change: AddressChange) -> ChangeResult {
        let removal = matches!(change, AddressChange::Remove { .. });
        match self.try_apply(change) {
            Ok(()) => ChangeResult::Done,
            Err(error) => match error.raw_os_error() {
                Some(libc::EADDRNOTAVAIL | libc::ENODEV | libc::ENXIO) if removal => ChangeResult::Absent,
                Some(libc::EACCES) if change.key().address.is_ipv6() => {
                    ChangeResult::Refused("IPv6 is turned off there (sysctl disable_ipv6)".into())
                }
                _ => ChangeResult::Refused(error.to_string()),
            },
        }
    }

    fn try_apply(&mut self, change: AddressChange) -> io::Result<()> {
        let key = change.key();
        if key.can_lead_subnet() {
            self.promote_secondaries(key.link)?;
        }
        match change {
            AddressChange::Add { lifetime, options, .. } => self.put(key, lifetime, options, NLM_F_CREATE | NLM_F_EXCL),
            AddressChange::Refresh { lifetime, options, .. } => self.put(key, lifetime, options, NLM_F_REPLACE),
            AddressChange::Remove { last_on_link, .. } => {
                let routes = if last_on_link { self.routes_over(key.link)? } else { Vec::new() };
                self.socket.execute(NetlinkRequest::new(libc::RTM_DELADDR, NLM_F_ACK, &address_message(key)))?;
                routes.iter().for_each(|route| self.restore_route(route));
                Ok(())
            }
        }
    }

    fn put(&mut self, key: AddressKey, lifetime: Option<u32>, options: AddressOptions, mode: u16) -> io::Result<()> {
        let mut message = address_message(key);
        if options.host_scope {
            message.header.scope = AddressScope::Host;
        }
        let mut flags = AddressFlags::empty();
        flags.set(AddressFlags::Nodad, key.address.is_ipv6());
        flags.set(AddressFlags::Noprefixroute, !options.prefix_route);
        let mut lifetimes = CacheInfo::default();
        lifetimes.ifa_preferred = 0;
        lifetimes.ifa_valid = lifetime.unwrap_or(u32::MAX);
        message.attributes.extend([
            AddressAttribute::Flags(flags),
            AddressAttribute::CacheInfo(lifetimes),
            AddressAttribute::Protocol(PROTOCOL.into()),
        ]);
        let mut request = NetlinkRequest::new(libc::RTM_NEWADDR, NLM_F_ACK | mode, &message);
        request.put(IFA_RT_PRIORITY, &METRIC.to_ne_bytes());
        self.socket.execute(request)
    }

    /// Looks first, because setting it wakes every listener; and every time, because nothing tells of a reset.
    fn promote_secondaries(&mut self, index: LinkIndex) -> io::Result<()> {
        if self.ipv4_option(index, PROMOTE_SECONDARIES)?.is_some_and(|value| value != 0) {
            return Ok(());
        }
        self.set_ipv4_option(index, PROMOTE_SECONDARIES, 1)
    }

    /// One of `net.ipv4.conf.LINK`, by its `IPV4_DEVCONF` number.
    pub fn ipv4_option(&mut self, index: LinkIndex, option: u16) -> io::Result<Option<u32>> {
        let mut value = None;
        let request = NetlinkRequest::new(libc::RTM_GETLINK, NLM_F_ACK, &LinkHeader { index, ..LinkHeader::default() });
        self.socket.query(request, |reply| value = decode::ipv4_option(reply.payload, option))?;
        Ok(value)
    }

    /// A pod's `/proc/sys` is read-only, and netlink is not.
    pub fn set_ipv4_option(&mut self, index: LinkIndex, option: u16, value: u32) -> io::Result<()> {
        let mut request =
            NetlinkRequest::new(libc::RTM_SETLINK, NLM_F_ACK, &LinkHeader { index, ..LinkHeader::default() });
        request.nest(libc::IFLA_AF_SPEC, |families| {
            families.nest(libc::AF_INET as u16, |ipv4| {
                ipv4.nest(IFLA_INET_CONF, |options| _ = options.put(option, &value.to_ne_bytes()));
            });
        });
        self.socket.execute(request)
    }

    /// The IPv4 routes that someone has laid over a link; those that others may depend on come first.
    fn routes_over(&mut self, link: LinkIndex) -> io::Result<Vec<Vec<u8>>> {
        let mut routes = Vec::new();
        self.each_route(|route, bytes| {
            let is_configured = route.destination.is_ipv4() && route.protocol != libc::RTPROT_KERNEL;
            if is_configured && route.next_hops().iter().any(|hop| hop.link == link) {
                routes.push(bytes.to_vec());
            }
        })?;
        routes.sort_by_key(|route| std::cmp::Reverse(route[6]));
        Ok(routes)
    }

    pub fn restore_route(&mut self, route: &[u8]) {
        // The other flags report a state, and the kernel refuses them in a request.
        let mut route = route.to_vec();
        route[8..ROUTE_HEADER].iter_mut().zip(RTNH_F_ONLINK.to_ne_bytes()).for_each(|(flag, keep)| *flag &= keep);
        let mut request = NetlinkRequest::default();
        request.message(libc::RTM_NEWROUTE, NLM_F_ACK | NLM_F_CREATE | NLM_F_APPEND, &route);
        // One that survived, or whose source was the address itself, is refused, and rightly.
        self.socket.execute(request).ok();
    }
}

/// Names a slot exactly. Without both attributes, a delete would match another mask, or the link's first address.
pub(super) fn address_message(key: AddressKey) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = if key.address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.header.prefix_len = key.prefix;
    message.header.index = key.link;
    message.attributes = vec![AddressAttribute::Local(key.address), AddressAttribute::Address(key.address)];
    message
}
