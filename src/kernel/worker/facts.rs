//! What the kernel tells the reconciler, and what the reconciler asks of the kernel.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use super::mark::Mark;
use crate::{
    model::{Name, mac::Mac, network::LinkIndex},
    support::compact::Key,
};

/// One entry in the kernel's list. An address can be there several times, on other links or with other masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AddressKey {
    pub address: IpAddr,
    pub prefix: u8,
    pub link: LinkIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelAddress {
    pub key: AddressKey,
    pub mark: Mark,
    /// Whole seconds left, rounded up; none if it is permanent.
    pub lifetime: Option<u32>,
    /// For IPv4: another address is its subnet's primary.
    pub secondary: bool,
    pub tentative: bool,
    /// Its scope is wider than the link, so it can be the source of routed traffic.
    pub global: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub index: LinkIndex,
    pub name: Name,
    pub mac: Option<Mac>,
    pub loopback: bool,
    /// An Ethernet link that does not use ARP, such as a dummy.
    pub dummy: bool,
    pub up: bool,
    pub carrier: bool,
    /// The bridge or bond that it is a port of.
    pub master: Option<LinkIndex>,
    /// The link that it is stacked on, as a VLAN is.
    pub parent: Option<LinkIndex>,
    /// Set on a port of a bond: the MAC that it had before it joined.
    pub permanent_mac: Option<Mac>,
}

/// One next hop of a default route in the main table, or a subnet that any table puts directly on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRoute {
    pub destination: IpNetwork,
    pub metric: u32,
    pub link: LinkIndex,
    pub gateway: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelEvent {
    Link(Interface),
    LinkGone(LinkIndex),
    Address(KernelAddress),
    AddressGone(AddressKey),
    RoutesChanged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressChange {
    /// Fails if the link already has this address with this mask.
    Add { key: AddressKey, lifetime: Option<u32>, options: AddressOptions },
    /// Renews an address of ours. Beware: the kernel would also create a missing address, or mark a foreign one.
    Refresh { key: AddressKey, lifetime: Option<u32>, options: AddressOptions },
    /// The kernel drops a link's IPv4 routes with its last IPv4 address.
    Remove { key: AddressKey, last_on_link: bool },
}

/// How an address is kept from changing the node's routes and source address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AddressOptions {
    pub host_scope: bool,
    pub prefix_route: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ChangeResult {
    Done,
    /// There was nothing to remove.
    Absent,
    Refused(String),
}

impl AddressKey {
    pub fn cidr(self) -> IpNetwork {
        IpNetwork::new(self.address, self.prefix).unwrap_or_else(|_| self.address.into())
    }

    /// True for an IPv4 address that can be its subnet's primary, whose removal also removes the secondaries.
    pub fn can_be_primary(self) -> bool {
        self.address.is_ipv4() && self.prefix < 32
    }
}

impl LinkRoute {
    pub fn is_default(&self) -> bool {
        self.destination.prefix() == 0
    }
}

impl Key for AddressKey {
    type Short = (u32, u8, LinkIndex);

    fn shorten(self) -> Option<Self::Short> {
        Some((self.address.shorten()?, self.prefix, self.link))
    }

    fn lengthen((address, prefix, link): Self::Short) -> AddressKey {
        AddressKey { address: IpAddr::lengthen(address), prefix, link }
    }
}

impl AddressChange {
    pub fn key(self) -> AddressKey {
        let (AddressChange::Add { key, .. } | AddressChange::Refresh { key, .. } | AddressChange::Remove { key, .. }) =
            self;
        key
    }
}
