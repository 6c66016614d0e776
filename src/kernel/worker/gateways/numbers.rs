//! Which gateway each address has, and which number each gateway has. Pure.

use std::{collections::BTreeMap, mem::take, net::IpAddr};

use ipnetwork::IpNetwork;

use crate::model::network::LinkIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gateway {
    pub link: LinkIndex,
    /// The router's address, with its subnet's prefix length.
    pub router: IpNetwork,
}

#[derive(Default)]
pub struct Numbers {
    capacity: u32,
    addresses: BTreeMap<IpAddr, Gateway>,
    uses: BTreeMap<Gateway, Use>,
    changes: NumberChanges,
}

#[derive(Default)]
struct Use {
    addresses: usize,
    /// Unique within its family, and kept while the gateway is in use, because connections carry it.
    number: Option<u32>,
    is_reported: bool,
}

#[derive(Default)]
pub struct NumberChanges {
    /// A gateway came or went, so `edits` are not all that has changed.
    pub renumbered: bool,
    pub edits: Vec<MarkEdit>,
    /// Gateways for which no number is free, each named once.
    pub left_without: Vec<Gateway>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkEdit {
    pub add: bool,
    pub address: IpAddr,
    pub number: u32,
}

impl Numbers {
    pub fn new(capacity: u32) -> Self {
        Numbers { capacity, ..Numbers::default() }
    }

    pub fn adopt(&mut self, gateway: Gateway, number: u32, addresses: impl Iterator<Item = IpAddr>) {
        self.uses.entry(gateway).or_default().number = (1..=self.capacity).contains(&number).then_some(number);
        addresses.for_each(|address| self.set(address, Some(gateway)));
        self.changes.renumbered = true;
    }

    pub fn set(&mut self, address: IpAddr, gateway: Option<Gateway>) {
        let before = match gateway {
            Some(gateway) => self.addresses.insert(address, gateway),
            None => self.addresses.remove(&address),
        };
        if before == gateway {
            return;
        }
        for (gateway, add) in [(before, false), (gateway, true)] {
            let Some(used) = gateway.map(|gateway| self.uses.entry(gateway).or_default()) else { continue };
            used.addresses = if add { used.addresses + 1 } else { used.addresses - 1 };
            self.changes.edits.extend(used.number.map(|number| MarkEdit { add, address, number }));
        }
    }

    pub fn take_changes(&mut self) -> NumberChanges {
        let before = self.uses.len();
        self.uses.retain(|_, used| used.addresses > 0);
        self.changes.renumbered |= self.uses.len() != before;
        let mut taken = Vec::from_iter(self.gateways().iter().map(|(it, number)| (it.router.is_ipv4(), *number)));
        for (gateway, used) in self.uses.iter_mut().filter(|(_, used)| used.number.is_none()) {
            let family = gateway.router.is_ipv4();
            used.number = (1..=self.capacity).find(|number| !taken.contains(&(family, *number)));
            if let Some(number) = used.number {
                taken.push((family, number));
                self.changes.renumbered = true;
            } else if !std::mem::replace(&mut used.is_reported, true) {
                self.changes.left_without.push(*gateway);
            }
        }
        take(&mut self.changes)
    }

    pub fn is_empty(&self) -> bool {
        self.uses.is_empty()
    }

    pub fn gateway_of(&self, address: IpAddr) -> Option<Gateway> {
        self.addresses.get(&address).copied()
    }

    pub fn gateways(&self) -> Vec<(Gateway, u32)> {
        self.uses.iter().filter_map(|(gateway, used)| Some((*gateway, used.number?))).collect()
    }

    pub fn addresses_of(&self, gateway: Gateway) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(move |(_, its)| **its == gateway).map(|(address, _)| *address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_keeps_its_number_and_one_past_the_limit_is_named_once_and_gets_the_next_that_is_free() {
        let gateway = |link| Gateway { link, router: "203.0.113.1/24".parse().unwrap() };
        let address = |host| IpAddr::from([203, 0, 113, host]);
        let mut numbers = Numbers::new(2);
        numbers.adopt(gateway(9), 1, [address(9)].into_iter());
        numbers.set(address(1), Some(gateway(1)));
        numbers.set(address(2), Some(gateway(2)));
        assert_eq!(numbers.take_changes().left_without, [gateway(2)]);
        assert_eq!(numbers.gateways(), [(gateway(1), 2), (gateway(9), 1)]);

        numbers.set(address(3), Some(gateway(1)));
        let NumberChanges { renumbered, edits, left_without } = numbers.take_changes();
        assert_eq!((renumbered, &edits[..]), (false, &[MarkEdit { add: true, address: address(3), number: 2 }][..]));
        assert_eq!(left_without, []);

        numbers.set(address(9), None);
        assert!(numbers.take_changes().renumbered);
        assert_eq!(numbers.gateways(), [(gateway(1), 2), (gateway(2), 1)]);
    }
}
