//! The table, spelled in nf_tables' netlink attributes. docs/kernel.md shows it as `nft` prints it.

use std::net::IpAddr;

use super::{numbers::*, policy::Element};
use crate::{model::service::Protocol, netlink::Request};

pub const TABLE: &str = "extip";
pub const INET: [u8; 4] = [libc::NFPROTO_INET as u8, 0, 0, 0];
/// Guarded addresses come first, as `Policy::adopt` needs.
pub const SETS: [&str; 4] = [IPV4.guarded, IPV6.guarded, IPV4.open, IPV6.open];

const ENTRY: &str = "prerouting";
const CHECK: &str = "guarded";
/// After connection tracking (-200), and before kube-proxy rewrites the address and the port (-100).
const PRIORITY: i32 = -160;
const CREATE: u16 = libc::NLM_F_CREATE as u16;
const REGISTER: u32 = libc::NFT_REG32_00 as u32;

/// `nft`'s numbers for types. The kernel only stores them, so that `nft` can print a set.
const PROTOCOL_TYPE: u32 = 12;
const PORT_TYPE: u32 = 13;

struct Family {
    number: u8,
    address_type: u32,
    address_length: u32,
    destination_offset: u32,
    guarded: &'static str,
    open: &'static str,
}

const IPV4: Family = Family {
    number: libc::NFPROTO_IPV4 as u8,
    address_type: 7,
    address_length: 4,
    destination_offset: 16,
    guarded: "guarded4",
    open: "open4",
};
const IPV6: Family = Family {
    number: libc::NFPROTO_IPV6 as u8,
    address_type: 8,
    address_length: 16,
    destination_offset: 24,
    guarded: "guarded6",
    open: "open6",
};

/// One expression of a rule. Loads go to [`REGISTER`] plus their number of words; tests read from it.
#[derive(Clone, Copy)]
enum Step<'a> {
    Meta { key: i32, word: u32 },
    Payload { base: i32, offset: u32, length: u32, word: u32 },
    ConnectionDirection,
    DestinationType,
    Equals(&'a [u8]),
    InSet(&'a str),
    Count,
    Verdict(i32),
    Goto(&'a str),
}

/// Starts a message about our table.
pub fn about_table(request: &mut Request, verb: i32, flags: u16) -> &mut Request {
    request.message(((libc::NFNL_SUBSYS_NFTABLES << 8) | verb) as u16, flags, &INET).put_text(TABLE_NAME, TABLE)
}

/// Creates what is missing and replaces all rules. The sets keep their elements.
pub fn define(batch: &mut Request) {
    // Flags of zero wake a dormant table.
    about_table(batch, libc::NFT_MSG_NEWTABLE, CREATE).put(TABLE_FLAGS, &be(0));
    about_table(batch, libc::NFT_MSG_DELRULE, 0);
    about_table(batch, libc::NFT_MSG_NEWCHAIN, CREATE).put_text(CHAIN_NAME, CHECK);
    about_table(batch, libc::NFT_MSG_NEWCHAIN, CREATE)
        .put_text(CHAIN_NAME, ENTRY)
        .nest(CHAIN_HOOK, |hook| {
            _ = hook.put(HOOK_HOOKNUM, &be(libc::NF_INET_PRE_ROUTING)).put(HOOK_PRIORITY, &be(PRIORITY))
        })
        .put(CHAIN_POLICY, &be(libc::NF_ACCEPT))
        .put_text(CHAIN_TYPE, "filter");

    let accept = Step::Verdict(libc::NF_ACCEPT);
    let meta = |key| Step::Meta { key, word: 0 };
    for Family { number, address_type, address_length: length, destination_offset: offset, guarded, open } in
        [IPV4, IPV6]
    {
        set(batch, guarded, address_type, length);
        set(batch, open, (address_type << 12) | (PROTOCOL_TYPE << 6) | PORT_TYPE, length + 8);
        let address = Step::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length, word: 0 };
        let destination = [meta(libc::NFT_META_NFPROTO), Step::Equals(&[number]), address];
        rule(batch, ENTRY, &[&destination[..], &[Step::InSet(guarded), Step::Goto(CHECK)]].concat());
        let protocol = Step::Meta { key: libc::NFT_META_L4PROTO, word: length / 4 };
        let port =
            Step::Payload { base: libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset: 2, length: 2, word: length / 4 + 1 };
        rule(batch, CHECK, &[&destination[..], &[protocol, port, Step::InSet(open), accept]].concat());
    }
    for icmp in [libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6] {
        rule(batch, CHECK, &[meta(libc::NFT_META_L4PROTO), Step::Equals(&[icmp as u8]), accept]);
    }
    let (loopback, reply, local) = (1_u32.to_ne_bytes(), [1], u32::from(libc::RTN_LOCAL).to_ne_bytes());
    rule(batch, CHECK, &[meta(libc::NFT_META_IIF), Step::Equals(&loopback), accept]);
    // Asking about connections also has the kernel join fragments, of which only the first has a port.
    rule(batch, CHECK, &[Step::ConnectionDirection, Step::Equals(&reply), accept]);
    // An entry can outlive its address, which may then be served by another node.
    rule(batch, CHECK, &[Step::DestinationType, Step::Equals(&local), Step::Count, Step::Verdict(libc::NF_DROP)]);
}

/// The set that an element belongs in, and its key there. Each field of a key fills whole words.
pub fn encode(element: Element) -> (&'static str, Vec<u8>) {
    let (Element::Guarded(address) | Element::Open(address, _)) = element;
    let (family, mut key) = match address {
        IpAddr::V4(v4) => (IPV4, v4.octets().to_vec()),
        IpAddr::V6(v6) => (IPV6, v6.octets().to_vec()),
    };
    let Element::Open(_, (protocol, port)) = element else { return (family.guarded, key) };
    let [high, low] = port.to_be_bytes();
    key.extend([protocol_number(protocol), 0, 0, 0, high, low, 0, 0]);
    (family.open, key)
}

pub fn decode(key: &[u8]) -> Option<Element> {
    let (address, rest) = match key.split_first_chunk::<16>() {
        Some((v6, rest)) => (IpAddr::from(*v6), rest),
        None => key.split_first_chunk::<4>().map(|(v4, rest)| (IpAddr::from(*v4), rest))?,
    };
    let &[number, _, _, _, high, low, _, _] = rest else { return rest.is_empty().then_some(Element::Guarded(address)) };
    let protocol =
        [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].into_iter().find(|p| protocol_number(*p) == number)?;
    Some(Element::Open(address, (protocol, u16::from_be_bytes([high, low]))))
}

fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => libc::IPPROTO_TCP as u8,
        Protocol::Udp => libc::IPPROTO_UDP as u8,
        Protocol::Sctp => libc::IPPROTO_SCTP as u8,
    }
}

fn set(batch: &mut Request, name: &str, key_type: u32, key_length: u32) {
    // The last is an identifier within the transaction, which must be there; rules go by the name.
    about_table(batch, libc::NFT_MSG_NEWSET, CREATE)
        .put_text(SET_NAME, name)
        .put(SET_KEY_TYPE, &key_type.to_be_bytes())
        .put(SET_KEY_LEN, &key_length.to_be_bytes())
        .put(SET_ID, &key_length.to_be_bytes());
}

fn rule(batch: &mut Request, chain: &str, steps: &[Step]) {
    about_table(batch, libc::NFT_MSG_NEWRULE, CREATE | libc::NLM_F_APPEND as u16)
        .put_text(RULE_CHAIN, chain)
        .nest(RULE_EXPRESSIONS, |list| {
            steps.iter().for_each(|step| _ = list.nest(LIST_ELEM, |expression| step.write(expression)))
        });
}

impl Step<'_> {
    fn write(self, out: &mut Request) {
        let mut expression = |name, numbers: &[(u16, u32)], rest: &dyn Fn(&mut Request)| {
            out.put_text(EXPR_NAME, name).nest(EXPR_DATA, |data| {
                numbers.iter().for_each(|(kind, number)| _ = data.put(*kind, &number.to_be_bytes()));
                rest(data);
            });
        };
        let verdict = |data: &mut Request, code, chain: Option<&str>| {
            data.nest(IMMEDIATE_DATA, |value| {
                value.nest(DATA_VERDICT, |verdict| {
                    verdict.put(VERDICT_CODE, &be(code));
                    chain.into_iter().for_each(|chain| _ = verdict.put_text(VERDICT_CHAIN, chain));
                });
            });
        };
        match self {
            Step::Meta { key, word } => expression("meta", &[(DREG, REGISTER + word), (META_KEY, key as u32)], &|_| {}),
            Step::Payload { base, offset, length, word } => {
                let place = [(PAYLOAD_BASE, base as u32), (PAYLOAD_OFFSET, offset), (PAYLOAD_LEN, length)];
                expression("payload", &[&[(DREG, REGISTER + word)], &place[..]].concat(), &|_| {});
            }
            Step::ConnectionDirection => {
                expression("ct", &[(DREG, REGISTER), (CT_KEY, libc::NFT_CT_DIRECTION as u32)], &|_| {})
            }
            Step::DestinationType => expression(
                "fib",
                &[(DREG, REGISTER), (FIB_RESULT, FIB_RESULT_ADDRTYPE), (FIB_FLAGS, FIB_F_DADDR)],
                &|_| {},
            ),
            Step::Equals(bytes) => {
                expression("cmp", &[(CMP_SREG, REGISTER), (CMP_OP, libc::NFT_CMP_EQ as u32)], &|data| {
                    data.nest(CMP_DATA, |value| _ = value.put(DATA_VALUE, bytes));
                })
            }
            Step::InSet(name) => {
                expression("lookup", &[(LOOKUP_SREG, REGISTER)], &|data| _ = data.put_text(LOOKUP_SET, name))
            }
            Step::Count => expression("counter", &[], &|_| {}),
            Step::Verdict(code) => expression("immediate", &[(DREG, REG_VERDICT)], &|data| verdict(data, code, None)),
            Step::Goto(chain) => {
                expression("immediate", &[(DREG, REG_VERDICT)], &|data| verdict(data, libc::NFT_GOTO, Some(chain)))
            }
        }
    }
}

fn be(number: i32) -> [u8; 4] {
    number.to_be_bytes()
}
