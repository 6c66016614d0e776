//! A conntrack entry in ctnetlink's attributes. The numbers are named without `CTA_` or `IPS_`.

use crate::{
    kernel::netlink::{NetlinkRequest, attribute, attributes, ip},
    model::flow::{Flow, FlowState, IpPort, Transport, Tuple},
};

pub const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const PROTOINFO: u16 = 4;
const NAT_SRC: u16 = 6;
const TIMEOUT: u16 = 7;
const MARK: u16 = 8;
const NAT_DST: u16 = 13;
const ZONE: u16 = 18;

const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const TUPLE_ZONE: u16 = 3;
/// The destination follows the source.
const IP_V4_SRC: u16 = 1;
const IP_V6_SRC: u16 = 3;
const PROTO_NUM: u16 = 1;
const PROTO_SRC_PORT: u16 = 2;
const PROTO_DST_PORT: u16 = 3;
const PROTOINFO_TCP: u16 = 1;
const TCP_STATE: u16 = 1;
const TCP_FLAGS_ORIGINAL: u16 = 4;
const TCP_FLAGS_REPLY: u16 = 5;
const NAT_V4_MINIP: u16 = 1;
const NAT_PROTO: u16 = 3;
const NAT_V6_MINIP: u16 = 4;
const PROTONAT_PORT_MIN: u16 = 1;

/// `SEEN_REPLY | ASSURED | CONFIRMED`. The kernel refuses a status without the last.
const IN_USE: u32 = 0x0e;
const FIXED_TIMEOUT: u32 = 0x400;
/// `SACK_PERM | BE_LIBERAL`. A new entry has not seen the windows, and would find packets to be outside them.
const LIBERAL: u8 = 0x0a;
const ESTABLISHED: u8 = 3;
const LAST_ACK: u8 = 6;
/// The length of `nfgenmsg`.
const HEADER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tracked {
    pub original: Tuple,
    pub reply: Tuple,
    pub state: FlowState,
    pub mark: u32,
    /// Packets no longer keep it alive.
    pub is_expiring: bool,
}

impl Tracked {
    pub fn is_open(&self) -> bool {
        !self.is_expiring && !self.has_closed()
    }

    pub fn has_closed(&self) -> bool {
        self.state.tcp > LAST_ACK
    }

    /// Unset unless it is open, and a service proxy has given it a backend.
    pub fn flow(&self) -> Option<Flow> {
        self.flow_in_any_state().filter(|_| self.is_open())
    }

    pub fn flow_in_any_state(&self) -> Option<Flow> {
        let flow = Flow { client: self.original, backend: self.reply.source, via: self.reply.destination };
        (flow.backend != flow.client.destination).then_some(flow)
    }

    /// Unset for other protocols than TCP and UDP, and for an entry in a zone, as Open vSwitch makes them.
    pub(super) fn read(payload: &[u8]) -> Option<Tracked> {
        let (mut original, mut reply, mut state, mut mark, mut status) = (None, None, FlowState::default(), 0, 0);
        for (kind, value) in attributes(payload.get(HEADER..)?) {
            let number = || value.first_chunk().map(|bytes| u32::from_be_bytes(*bytes));
            match kind {
                TUPLE_ORIG => original = read_tuple(value),
                TUPLE_REPLY => reply = read_tuple(value),
                STATUS => status = number()?,
                TIMEOUT => state.timeout = number()?,
                MARK => mark = number()?,
                PROTOINFO => state.tcp = *attribute(attribute(value, PROTOINFO_TCP)?, TCP_STATE)?.first()?,
                ZONE => return None,
                _ => {}
            }
        }
        Some(Tracked { original: original?, reply: reply?, state, mark, is_expiring: status & FIXED_TIMEOUT != 0 })
    }

    /// The kernel translates only what it is asked to, so the reply is given untranslated, and the NAT beside it.
    pub(super) fn write(&self, out: &mut NetlinkRequest) {
        write_tuple(out, TUPLE_REPLY, self.original.reversed());
        let translated = self.reply.reversed();
        let nat = [
            (NAT_DST, self.original.destination, translated.destination),
            (NAT_SRC, self.original.source, translated.source),
        ];
        for (kind, _, IpPort { ip, port }) in nat.into_iter().filter(|(_, from, to)| from != to) {
            out.nest(kind, |range| {
                range.put_ip(if ip.is_ipv4() { NAT_V4_MINIP } else { NAT_V6_MINIP }, ip);
                range.nest(NAT_PROTO, |ports| _ = ports.put(PROTONAT_PORT_MIN, &port.to_be_bytes()));
            });
        }
        out.put(STATUS, &IN_USE.to_be_bytes()).put(TIMEOUT, &self.state.timeout.to_be_bytes());
        if self.mark != 0 {
            out.put(MARK, &self.mark.to_be_bytes());
        }
        if self.original.transport == Transport::Tcp {
            // The rest of a handshake passes an established entry.
            let tcp = |tcp: &mut NetlinkRequest| {
                tcp.put(TCP_STATE, &[self.state.tcp.clamp(ESTABLISHED, LAST_ACK)]);
                tcp.put(TCP_FLAGS_ORIGINAL, &[LIBERAL; 2]).put(TCP_FLAGS_REPLY, &[LIBERAL; 2]);
            };
            out.nest(PROTOINFO, |info| _ = info.nest(PROTOINFO_TCP, tcp));
        }
    }
}

pub(super) fn write_expiry(out: &mut NetlinkRequest, seconds: u32) {
    out.put(STATUS, &(IN_USE | FIXED_TIMEOUT).to_be_bytes()).put(TIMEOUT, &seconds.to_be_bytes());
}

pub(super) fn write_tuple(out: &mut NetlinkRequest, kind: u16, Tuple { destination, transport, source }: Tuple) {
    let first = if source.ip.is_ipv4() { IP_V4_SRC } else { IP_V6_SRC };
    out.nest(kind, |tuple| {
        tuple.nest(TUPLE_IP, |ips| _ = ips.put_ip(first, source.ip).put_ip(first + 1, destination.ip));
        tuple.nest(TUPLE_PROTO, |ports| {
            ports.put(PROTO_NUM, &[transport as u8]);
            ports.put(PROTO_SRC_PORT, &source.port.to_be_bytes()).put(PROTO_DST_PORT, &destination.port.to_be_bytes());
        });
    });
}

fn read_tuple(bytes: &[u8]) -> Option<Tuple> {
    let (mut ips, mut ports, mut transport) = ([None; 2], [None; 2], None);
    for (part, value) in attributes(bytes) {
        if part == TUPLE_ZONE {
            return None;
        }
        for (kind, value) in attributes(value) {
            match (part, kind) {
                (TUPLE_IP, _) => ips[usize::from(kind != IP_V4_SRC && kind != IP_V6_SRC)] = ip(value),
                (TUPLE_PROTO, PROTO_NUM) => transport = Transport::from_number(*value.first()?),
                (TUPLE_PROTO, PROTO_SRC_PORT | PROTO_DST_PORT) => {
                    ports[usize::from(kind == PROTO_DST_PORT)] = value.first_chunk().copied().map(u16::from_be_bytes)
                }
                _ => {}
            }
        }
    }
    let end = |which: usize| Some(IpPort { ip: ips[which]?, port: ports[which]? });
    Some(Tuple { source: end(0)?, destination: end(1)?, transport: transport? })
}
