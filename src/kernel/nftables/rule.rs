//! The expressions that a rule is made of.

use std::time::Duration;

use super::numbers::*;
use crate::kernel::netlink::NetlinkRequest;

const REGISTER: u32 = libc::NFT_REG32_00 as u32;

/// What differs between IPv4 and IPv6 in a rule.
#[derive(Clone, Copy)]
pub struct IpFamily {
    pub number: u8,
    /// `nft`'s number for the type. The kernel only stores it, so that `nft` can print a set.
    pub address_type: u32,
    pub address_length: u32,
    destination_offset: u32,
    tracked_destination: i32,
}

pub const IPV4: IpFamily = IpFamily {
    number: libc::NFPROTO_IPV4 as u8,
    address_type: 7,
    address_length: 4,
    destination_offset: 16,
    tracked_destination: CT_DST_IP,
};
pub const IPV6: IpFamily = IpFamily {
    number: libc::NFPROTO_IPV6 as u8,
    address_type: 8,
    address_length: 16,
    destination_offset: 24,
    tracked_destination: CT_DST_IP6,
};

/// Loads go to one register, plus their number of words. Tests and stores read from it.
#[derive(Clone, Copy)]
pub enum Expression<'a> {
    Meta {
        key: i32,
        word: u32,
    },
    SetMeta(i32),
    Payload {
        base: i32,
        offset: u32,
        length: u32,
        word: u32,
    },
    Connection(i32),
    SetConnection(i32),
    /// A field of the connection's first packet, before any NAT.
    Original(i32),
    DestinationType,
    /// `register & keep ^ flip`.
    Bits {
        keep: u32,
        flip: u32,
    },
    Equals(&'a [u8]),
    InSet(&'a str),
    /// Adds the key if it is missing, and has the kernel delete it after this time.
    UpdateSet(&'a str, Duration),
    Count,
    Verdict(i32),
    Goto(&'a str),
}

impl IpFamily {
    pub fn destination(self) -> Expression<'static> {
        let (offset, length) = (self.destination_offset, self.address_length);
        Expression::Payload { base: libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length, word: 0 }
    }

    pub fn original_destination(self) -> Expression<'static> {
        Expression::Original(self.tracked_destination)
    }
}

impl Expression<'_> {
    pub(super) fn write(self, out: &mut NetlinkRequest) {
        let mut expression = |name, numbers: &[(u16, u32)], rest: &dyn Fn(&mut NetlinkRequest)| {
            out.put_text(EXPR_NAME, name).nest(EXPR_DATA, |data| {
                numbers.iter().for_each(|(kind, number)| _ = data.put(*kind, &number.to_be_bytes()));
                rest(data);
            });
        };
        let verdict = |data: &mut NetlinkRequest, code, chain: Option<&str>| {
            data.nest(IMMEDIATE_DATA, |value| {
                value.nest(DATA_VERDICT, |verdict| {
                    verdict.put(VERDICT_CODE, &i32::to_be_bytes(code));
                    chain.into_iter().for_each(|chain| _ = verdict.put_text(VERDICT_CHAIN, chain));
                });
            });
        };
        match self {
            Expression::Meta { key, word } => {
                expression("meta", &[(DREG, REGISTER + word), (META_KEY, key as u32)], &|_| {})
            }
            Expression::Payload { base, offset, length, word } => {
                let place = [(PAYLOAD_BASE, base as u32), (PAYLOAD_OFFSET, offset), (PAYLOAD_LEN, length)];
                expression("payload", &[&[(DREG, REGISTER + word)], &place[..]].concat(), &|_| {});
            }
            Expression::SetMeta(key) => expression("meta", &[(META_KEY, key as u32), (META_SREG, REGISTER)], &|_| {}),
            Expression::Connection(key) => expression("ct", &[(DREG, REGISTER), (CT_KEY, key as u32)], &|_| {}),
            Expression::SetConnection(key) => expression("ct", &[(CT_KEY, key as u32), (CT_SREG, REGISTER)], &|_| {}),
            Expression::Original(key) => {
                expression("ct", &[(DREG, REGISTER), (CT_KEY, key as u32)], &|data| _ = data.put(CT_DIRECTION, &[0]))
            }
            Expression::Bits { keep, flip } => expression(
                "bitwise",
                &[(BITWISE_SREG, REGISTER), (BITWISE_DREG, REGISTER), (BITWISE_LEN, 4)],
                &|data| {
                    data.nest(BITWISE_MASK, |value| _ = value.put(DATA_VALUE, &keep.to_ne_bytes()));
                    data.nest(BITWISE_XOR, |value| _ = value.put(DATA_VALUE, &flip.to_ne_bytes()));
                },
            ),
            Expression::DestinationType => expression(
                "fib",
                &[(DREG, REGISTER), (FIB_RESULT, FIB_RESULT_ADDRTYPE), (FIB_FLAGS, FIB_F_DADDR)],
                &|_| {},
            ),
            Expression::Equals(bytes) => {
                expression("cmp", &[(CMP_SREG, REGISTER), (CMP_OP, libc::NFT_CMP_EQ as u32)], &|data| {
                    data.nest(CMP_DATA, |value| _ = value.put(DATA_VALUE, bytes));
                })
            }
            Expression::InSet(name) => {
                expression("lookup", &[(LOOKUP_SREG, REGISTER)], &|data| _ = data.put_text(LOOKUP_SET, name))
            }
            Expression::UpdateSet(name, timeout) => {
                let numbers = [(DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE as u32), (DYNSET_SREG_KEY, REGISTER)];
                let milliseconds = u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX).to_be_bytes();
                expression("dynset", &numbers, &|data| {
                    data.put_text(DYNSET_SET_NAME, name).put(DYNSET_TIMEOUT, &milliseconds);
                })
            }
            Expression::Count => expression("counter", &[], &|_| {}),
            Expression::Verdict(code) => {
                expression("immediate", &[(DREG, REG_VERDICT)], &|data| verdict(data, code, None))
            }
            Expression::Goto(chain) => {
                expression("immediate", &[(DREG, REG_VERDICT)], &|data| verdict(data, libc::NFT_GOTO, Some(chain)))
            }
        }
    }
}
