//! Addresses and ranges, read as Kubernetes reads them and as people type them.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::LazyLock,
};

use ipnetwork::IpNetwork;

/// Reads an address as Kubernetes does: leading zeros are decimal, and `::ffff:a.b.c.d` is IPv4.
pub fn parse_address(text: &str) -> Result<IpAddr, String> {
    let text = text.trim();
    let address =
        if text.contains(':') { parse_v6(text).map(|v6| v6.to_canonical()) } else { parse_v4(text).map(IpAddr::V4) };
    address.ok_or_else(|| format!("{text:?} is not an IP address"))
}

/// What no host may own: unspecified, loopback, link-local, multicast and broadcast addresses.
pub fn reserved() -> &'static [AddressRange] {
    const RANGES: [&str; 8] = [
        "0.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "224.0.0.0/4",
        "255.255.255.255",
        "::/127",
        "fe80::/10",
        "ff00::/8",
    ];
    static PARSED: LazyLock<Vec<AddressRange>> =
        LazyLock::new(|| RANGES.iter().flat_map(|range| range.parse()).collect());
    &PARSED
}

pub fn is_reserved(address: IpAddr) -> bool {
    reserved().iter().any(|range| range.contains(address))
}

/// True for what `::100` means: no network has a prefix that begins with a group of zeros.
pub fn is_ipv6_suffix(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.segments()[0] == 0)
}

/// The ranges in which no client could reach a host: the reserved ones, IPv6 suffixes, and IPv6's discard prefix.
///
/// Space that is merely unassigned, such as `dead:beef::/64`, is left out because private networks do use it.
pub fn unreachable() -> impl Iterator<Item = AddressRange> {
    reserved().iter().copied().chain(["::/16", "100::/64"].into_iter().flat_map(str::parse))
}

/// True for the last address of an IPv4 subnet that is large enough to broadcast.
pub fn is_broadcast_of(subnet: IpNetwork, address: IpAddr) -> bool {
    subnet.is_ipv4() && subnet.prefix() < 31 && subnet.broadcast() == address
}

pub fn to_number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_bits().into(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// An inclusive run of addresses of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressRange {
    pub first: IpAddr,
    pub last: IpAddr,
}

impl AddressRange {
    pub fn contains(&self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }
}

/// Takes one address, a CIDR (host bits are ignored) or `first-last`.
impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let within = |cause: String| format!("range {text:?}: {cause}");
        if let Some((address, prefix)) = text.split_once('/') {
            let address = parse_address(address).map_err(within)?;
            let subnet = prefix.trim().parse().ok().and_then(|prefix| IpNetwork::new(address, prefix).ok());
            let subnet = subnet.ok_or_else(|| within(format!("{prefix:?} is not a prefix length for {address}")))?;
            return Ok(AddressRange { first: subnet.network(), last: subnet.broadcast() });
        }
        // Word processors and wikis turn a hyphen into a dash.
        let Some((first, last)) = text.split_once(['-', '–', '—']) else {
            return parse_address(text).map(|address| AddressRange { first: address, last: address });
        };
        let (first, last) = (parse_address(first).map_err(within)?, parse_address(last).map_err(within)?);
        if first.is_ipv4() != last.is_ipv4() {
            Err(format!("range {text:?} mixes IPv4 and IPv6"))
        } else if first > last {
            Err(format!("range {text:?} is reversed; write {last}-{first}"))
        } else {
            Ok(AddressRange { first, last })
        }
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(out, "{}", self.first)
        } else {
            write!(out, "{}-{}", self.first, self.last)
        }
    }
}

fn parse_v4(text: &str) -> Option<Ipv4Addr> {
    let mut parts = text.split('.');
    let mut octets = [0; 4];
    for octet in &mut octets {
        *octet = parts.next().filter(|part| part.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()?;
    }
    parts.next().is_none().then(|| octets.into())
}

fn parse_v6(text: &str) -> Option<Ipv6Addr> {
    // Kubernetes also admits padded groups and a padded IPv4 tail, which the standard parser refuses.
    let unpadded = |group: &str| match group.trim_start_matches('0') {
        _ if group.contains('.') => parse_v4(group).map(|v4| v4.to_string()),
        "" if !group.is_empty() => Some("0".to_owned()),
        digits => Some(digits.to_owned()),
    };
    text.parse().ok().or_else(|| text.split(':').map(unpadded).collect::<Option<Vec<_>>>()?.join(":").parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_means_what_kubernetes_means() {
        for (spelling, meaning) in [
            ("2001:DB8::50", "2001:db8::50"),
            ("2001:0db8:0000:0000:0000:0000:0000:0050", "2001:db8::50"),
            ("2001:00db8::00000:50", "2001:db8::50"),
            ("198.051.100.052", "198.51.100.52"),
            ("::ffff:198.51.100.53", "198.51.100.53"),
            ("::FFFF:198.051.100.053", "198.51.100.53"),
        ] {
            assert_eq!(parse_address(spelling).unwrap().to_string(), meaning);
        }
    }

    #[test]
    fn near_misses_are_not_addresses() {
        for text in ["", "1.2.3", "1.2.3.4.5", "1.2.3.256", "1.2.3.+4", "1..3.4", ":::", "fe80::1%eth0", "1.2.3.4/32"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ranges_work_as_people_type_them() {
        for (typed, range) in [
            (" 198.51.100.1 - 198.51.100.9 ", "198.51.100.1-198.51.100.9"),
            ("198.51.100.1–198.51.100.9", "198.51.100.1-198.51.100.9"),
            ("198.51.100.70/28", "198.51.100.64-198.51.100.79"),
            ("2001:DB8::105/120", "2001:db8::100-2001:db8::1ff"),
            ("0.0.0.0/0", "0.0.0.0-255.255.255.255"),
            ("2001:db8::1/128", "2001:db8::1"),
            ("198.51.100.9", "198.51.100.9"),
        ] {
            assert_eq!(typed.parse::<AddressRange>().unwrap().to_string(), range);
        }
    }

    #[test]
    fn a_bad_range_is_named_with_its_fault() {
        for (typed, fault) in [
            ("198.51.100.9-198.51.100.1", "reversed"),
            ("198.51.100.1-2001:db8::1", "mixes"),
            ("198.51.100.1/33", "prefix length"),
            ("198.51.100.1-9", "not an IP address"),
        ] {
            let message = typed.parse::<AddressRange>().unwrap_err();
            assert!(message.contains(typed) && message.contains(fault), "{message}");
        }
    }

    #[test]
    fn a_range_holds_only_its_own_family() {
        let all_v4: AddressRange = "0.0.0.0/0".parse().unwrap();
        assert!(all_v4.contains("198.51.100.1".parse().unwrap()));
        assert!(!all_v4.contains("::1".parse().unwrap()));
    }
}
