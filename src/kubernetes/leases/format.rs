//! The stored form of a report: JSON, with each status's addresses packed to fit an annotation.
//!
//! A packed list is base64 of variable-length integers, three for each address in ascending order:
//! the step from the address before, the term, and the seconds since the group's `since`.
//! The list of draining addresses has the count of connections plus one, or 0 for none yet, in place of the term.
//! Readers ignore fields that they do not know, so a later version may add some.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use serde::{Deserialize, Serialize};

use crate::model::{
    Name,
    address::{parse_address, to_number},
    bgp::SessionReport,
    connections::{ConnectionsReport, Listener},
    report::{Entry, Profile, Report, ReportBuilder, Status},
};

const VERSION: u32 = 1;
/// An object's annotations may total 256 KiB; the rest is for `extip rebalance`.
const MOST_BYTES: usize = 200 * 1024;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    profile: Profile,
    #[serde(default)]
    groups: Vec<StatusGroup>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    connections: Option<StoredConnections>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    sessions: Vec<SessionReport>,
}

#[derive(Serialize, Deserialize)]
struct StatusGroup {
    #[serde(flatten)]
    status: Status,
    since: u32,
    #[serde(flatten)]
    addresses: Packed,
}

#[derive(Serialize, Deserialize)]
struct StoredConnections {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    listener: Option<Listener>,
    #[serde(flatten)]
    draining: Packed,
}

#[derive(Serialize, Deserialize)]
struct Packed {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    v4: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    v6: String,
}

/// An address and its two numbers.
type Item = (IpAddr, u32, u32);

/// What does not fit is left out, held addresses last. Peers then find those on the wire.
pub fn encode(report: &Report) -> String {
    let sessions = report.sessions.clone();
    let mut room = MOST_BYTES.saturating_sub(serde_json::to_string(&sessions).map_or(0, |text| text.len()));
    let groups = report.groups().into_iter().map_while(|(status, entries)| {
        room = room
            .checked_sub(serde_json::to_string(status).ok()?.len() + r#""since":4294967295,"v4":"","v6":"","#.len())?;
        let since = entries.clone().map(|entry| entry.since).min()?;
        let addresses = Packed::new(entries.map(|entry| (entry.address, entry.term, entry.since - since)), &mut room);
        Some(StatusGroup { status: status.clone(), since, addresses })
    });
    let groups = groups.collect();
    let connections = report.connections.as_ref().map(|ConnectionsReport { listener, draining }| {
        let items = draining.iter().map(|(address, count)| (*address, count.map_or(0, |it| it.saturating_add(1)), 0));
        StoredConnections { listener: listener.clone(), draining: Packed::new(items, &mut room) }
    });
    let stored = Stored { version: VERSION, profile: report.profile.clone(), groups, connections, sessions };
    serde_json::to_string(&stored).unwrap_or_default()
}

pub fn decode(text: &str) -> Result<Report, String> {
    const MALFORMED: &str = "its report has a malformed list of addresses";
    let stored: Stored = serde_json::from_str(text).map_err(|error| format!("its report is malformed: {error}"))?;
    if stored.version != VERSION {
        return Err(format!("its report has version {}, and this extip reads version {VERSION}", stored.version));
    }
    // An address takes four characters at least.
    let mut builder = ReportBuilder::with_capacity(text.len() / 4);
    for StatusGroup { status, since, addresses } in &stored.groups {
        let add = |(address, term, age): Item| {
            builder.add(Entry { address, status, term, since: since.checked_add(age)? });
            Some(())
        };
        addresses.unpack(add).ok_or(MALFORMED)?;
    }
    let mut report = builder.finish(stored.profile);
    report.sessions = stored.sessions;
    if let Some(StoredConnections { listener, draining: packed }) = stored.connections {
        let draining = &mut report.connections.insert(ConnectionsReport { listener, ..Default::default() }).draining;
        let add = |(address, count, _): Item| {
            draining.insert(address, count.checked_sub(1));
            Some(())
        };
        packed.unpack(add).ok_or(MALFORMED)?;
    }
    Ok(report)
}

pub fn decode_moves(text: &str) -> Vec<(IpAddr, Name)> {
    let requests = text.split(',').filter_map(|request| request.split_once('='));
    requests.filter_map(|(address, node)| Some((parse_address(address).ok()?, node.trim().into()))).collect()
}

impl Packed {
    fn new(items: impl Iterator<Item = Item> + Clone, room: &mut usize) -> Packed {
        let v4 = pack(items.clone().take_while(|(address, ..)| address.is_ipv4()), room);
        Packed { v4, v6: pack(items.skip_while(|(address, ..)| address.is_ipv4()), room) }
    }

    fn unpack(&self, mut each: impl FnMut(Item) -> Option<()>) -> Option<()> {
        unpack(&self.v4, |number| Some(Ipv4Addr::from_bits(number.try_into().ok()?).into()), &mut each)?;
        unpack(&self.v6, |number| Some(Ipv6Addr::from_bits(number).into()), &mut each)
    }
}

fn pack(items: impl Iterator<Item = Item>, room: &mut usize) -> String {
    let mut bytes = Vec::new();
    let mut previous = 0;
    for (address, first, second) in items {
        let (number, length) = (to_number(address), bytes.len());
        for mut value in [number - previous, first.into(), second.into()] {
            while value >= 0x80 {
                bytes.push(value as u8 | 0x80);
                value >>= 7;
            }
            bytes.push(value as u8);
        }
        previous = number;
        if bytes.len().div_ceil(3) * 4 > *room {
            bytes.truncate(length);
            break;
        }
    }
    let text = BASE64_STANDARD_NO_PAD.encode(bytes);
    *room = room.saturating_sub(text.len());
    text
}

fn unpack(text: &str, address: fn(u128) -> Option<IpAddr>, each: &mut dyn FnMut(Item) -> Option<()>) -> Option<()> {
    let mut bytes = BASE64_STANDARD_NO_PAD.decode(text).ok()?.into_iter();
    let mut number = 0u128;
    while bytes.len() > 0 {
        number = number.checked_add(read_integer(&mut bytes)?)?;
        let mut small = || u32::try_from(read_integer(&mut bytes)?).ok();
        each((address(number)?, small()?, small()?))?;
    }
    Some(())
}

fn read_integer(bytes: &mut impl Iterator<Item = u8>) -> Option<u128> {
    let mut value = 0;
    for shift in (0..u128::BITS).step_by(7) {
        let byte = bytes.next()?;
        value |= u128::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        limits::ADDRESSES_PER_NODE,
        state::{Cause, State},
    };

    fn held(addresses: impl Iterator<Item = IpAddr>) -> Report {
        let (status, mut builder) = (Status::of(State::Held), ReportBuilder::default());
        for (address, age) in addresses.zip(0..) {
            builder.add(Entry { address, status: &status, term: age % 7, since: 1_700_000_000 + age * 1_000 });
        }
        builder.finish(Profile::default())
    }

    #[test]
    fn a_report_of_version_1_stays_readable() {
        let stored = r#"{"version":1,"links":[{"name":"eth0","mac":"52:54:00:12:34:56","loopback":false,"carrier":true,"addresses":["198.51.100.2/24"],"linkLocal":"fe80::2","gateways":["198.51.100.1"],"defaultV4":true,"defaultV6":false,"named":false}],"proxyHealthy":true,"cutOff":[],"echoBlocked":["n2"],"groups":[{"state":"Held","interface":"eth0","cause":"NodeLost","since":1700000000,"v4":"h8jNsQwDAAIBBQ"}]}"#;
        let report = decode(stored).unwrap();
        let entry = report.holding("198.51.100.9".parse().unwrap()).unwrap();
        assert_eq!((entry.term, entry.since, entry.status.cause), (1, 1_700_000_005, Some(Cause::NodeLost)));
        assert_eq!(report.holding("198.51.100.7".parse().unwrap()).unwrap().term, 3);
        assert_eq!(encode(&report), stored);
    }

    #[test]
    fn draining_addresses_keep_their_counts() {
        let stored = r#"{"version":1,"links":[],"proxyHealthy":false,"cutOff":[],"echoBlocked":[],"groups":[],"connections":{"listener":{"port":7947,"key":"a2V5"},"v4":"h8jNsQwAAAEBAAEzAA"}}"#;
        let report = decode(stored).unwrap();
        let counts = report.connections.as_ref().unwrap().draining.iter().map(|(ip, count)| (ip.to_string(), *count));
        let expected = [("198.51.100.7", None), ("198.51.100.8", Some(0)), ("198.51.100.9", Some(50))];
        assert_eq!(Vec::from_iter(counts), expected.map(|(ip, count)| (ip.to_owned(), count)));
        assert_eq!(encode(&report), stored);
    }

    #[test]
    fn routes_and_sessions_stay_readable() {
        let stored = r#"{"version":1,"links":[],"proxyHealthy":false,"cutOff":[],"echoBlocked":[],"groups":[{"state":"Held","interface":"lo","everyNode":true,"route":{"peers":["tor"],"communities":[4227858439,[1,2,3]],"localPref":50,"stage":"Announced"},"since":0,"v4":"h8jNsQwDAA"}],"sessions":[{"peer":"tor","peerAddress":"198.51.100.1","localAddress":"198.51.100.2","established":true,"since":7,"families":["IPv4"],"sent":1,"waiting":0,"gracefulRestart":true,"bfdUp":null,"drops":0,"error":null,"warning":null}]}"#;
        let (report, address) = (decode(stored).unwrap(), "198.51.100.7".parse().unwrap());
        let route = report.holding(address).unwrap().status.route.as_ref().unwrap();
        assert_eq!(
            Vec::from_iter(route.advertisement.communities.iter().map(|it| it.to_string())),
            ["64512:7", "1:2:3"]
        );
        assert!(report.announces(address));
        assert_eq!(encode(&report), stored);
    }

    #[test]
    fn an_offer_of_a_provisional_address_stays_readable() {
        let stored = r#"{"version":1,"links":[],"proxyHealthy":false,"cutOff":[],"echoBlocked":[],"groups":[{"state":"Offered","detail":"n2","provisional":true,"since":0,"v4":"AQEA"}]}"#;
        let report = decode(stored).unwrap();
        assert!(report.entries().next().unwrap().status.provisional);
        assert_eq!(encode(&report), stored);
    }

    #[test]
    fn a_newer_agents_fields_and_states_are_tolerated() {
        let report =
            decode(r#"{"version":1,"new":1,"groups":[{"state":"Novel","new":1,"since":0,"v4":"AQEA"}]}"#).unwrap();
        assert_eq!(report.entries().next().unwrap().status.state, State::Unknown);
    }

    #[test]
    fn a_full_node_fits() {
        let v4 = (0..ADDRESSES_PER_NODE as u32 / 2).map(|host| IpAddr::V4(Ipv4Addr::from_bits(0xc612_0000 + host * 3)));
        let v6 = (0..ADDRESSES_PER_NODE as u128 / 2)
            .map(|host| IpAddr::V6(Ipv6Addr::from_bits((0x2001_0db8 << 96) + host * 300)));
        let report = held(v4.chain(v6));
        assert!(decode(&encode(&report)).unwrap() == report);
    }

    #[test]
    fn what_does_not_fit_is_left_out() {
        let mut random = fastrand::Rng::with_seed(1);
        let text = encode(&held((0..ADDRESSES_PER_NODE).map(|_| IpAddr::V6(random.u128(..).into()))));
        assert!(text.len() < MOST_BYTES + 1_024);
        assert!((5_000..ADDRESSES_PER_NODE).contains(&decode(&text).unwrap().entries().len()));
    }
}
