//! This node's links, and the profile in which its peers see them.

use std::collections::BTreeSet;

use super::{time::Moment, timers::RECONFIGURATION_GRACE};
use crate::model::{
    Name,
    mac::Mac,
    network::{Link, LinkIndex, Network},
    report::{Forwarding, Profile},
};

#[derive(Debug, Default)]
pub struct LocalNode {
    network: Network,
    /// This node judges itself by the same data as its peers do.
    profile: Profile,
    /// The interfaces that pools name. They are in the profile even without an address.
    pool_links: BTreeSet<Name>,
    settled_at: Moment,
    /// A dry run sends no frames.
    passive: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LinkChange {
    LostCarrier(LinkIndex),
    GainedCarrier(LinkIndex),
    NewMac(LinkIndex),
    /// The links in the profile have changed.
    Profile,
    /// Any link's addresses have changed, so another program may have added or removed one that a Service claims.
    Addresses,
    /// `extip vip` has other addresses on this node than before.
    ControlPlane,
    /// A pool names a port, whose master serves in its place from now on.
    Port {
        port: Name,
        master: Name,
    },
}

impl LocalNode {
    pub fn new(passive: bool, drain_on_cordon: bool) -> Self {
        LocalNode { passive, profile: Profile { drain_on_cordon, ..Profile::default() }, ..LocalNode::default() }
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn link(&self, index: LinkIndex) -> Option<&Link> {
        self.network.link(index)
    }

    /// Until then, a link that has lost its subnet or route may only be in the middle of a reconfiguration.
    pub fn settled_at(&self) -> Moment {
        self.settled_at
    }

    /// Our MAC on a link, if we can send ARP and NDP there.
    pub fn sending_mac(&self, link: LinkIndex) -> Option<Mac> {
        self.link(link).filter(|link| link.carrier && !self.passive)?.mac
    }

    pub fn can_send_on(&self, link: LinkIndex) -> bool {
        self.sending_mac(link).is_some()
    }

    /// Returns whether that is a change.
    pub fn set_proxy_health(&mut self, healthy: bool) -> bool {
        std::mem::replace(&mut self.profile.proxy_healthy, healthy) != healthy
    }

    /// Returns whether that is a change.
    pub fn set_forwarding(&mut self, forwarding: Forwarding) -> bool {
        std::mem::replace(&mut self.profile.forwarding, forwarding) != forwarding
    }

    pub fn set_network(&mut self, network: Network, now: Moment) -> Vec<LinkChange> {
        let before = std::mem::replace(&mut self.network, network);
        let (is_first, mut changes) = (before.links.is_empty(), Vec::new());
        for old in before.links.iter().filter(|old| old.carrier) {
            let has_changed_back = before.mac_changes.get(&old.index) != self.network.mac_changes.get(&old.index);
            match self.link(old.index).filter(|link| link.carrier) {
                None => changes.push(LinkChange::LostCarrier(old.index)),
                Some(link) if link.mac != old.mac || has_changed_back => changes.push(LinkChange::NewMac(old.index)),
                Some(_) => {}
            }
        }
        changes.extend(self.update_profile());
        if !is_first {
            if changes.contains(&LinkChange::Profile) {
                self.settled_at = now + RECONFIGURATION_GRACE;
            }
            let had_carrier = |link: &Link| before.link(link.index).is_some_and(|old| old.carrier);
            let came = self.profile.links.iter().filter(|link| self.can_send_on(link.index) && !had_carrier(link));
            changes.extend(came.map(|link| LinkChange::GainedCarrier(link.index)));
        }
        if self.profile.control_plane != self.network.control_plane {
            self.profile.control_plane.clone_from(&self.network.control_plane);
            changes.push(LinkChange::ControlPlane);
        }
        let addresses =
            |network: &Network| network.links.iter().flat_map(|link| link.addresses.clone()).collect::<BTreeSet<_>>();
        if addresses(&before) != addresses(&self.network) || self.profile.links.is_empty() {
            changes.push(LinkChange::Addresses);
        }
        changes
    }

    pub fn add_pool_links(&mut self, names: &[Name]) -> Vec<LinkChange> {
        if names.iter().all(|name| self.pool_links.contains(name)) {
            return Vec::new();
        }
        self.pool_links.extend(names.iter().cloned());
        self.update_profile()
    }

    fn update_profile(&mut self) -> Vec<LinkChange> {
        let links = self.network.candidates(|name| self.pool_links.contains(name));
        if links == self.profile.links {
            return Vec::new();
        }
        let before = std::mem::replace(&mut self.profile.links, links);
        let mut changes = vec![LinkChange::Profile];
        for link in &self.profile.links {
            let is_new = |port: &&Name| !before.iter().any(|old| old.index == link.index && old.is_called(port));
            let change = |port: &Name| LinkChange::Port { port: port.clone(), master: link.name.clone() };
            changes.extend(link.ports.iter().filter(is_new).map(change));
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::{LinkChange::*, *};
    use crate::placement::fixtures::{LINK, OWN_MAC, link, network};

    #[test]
    fn a_bounce_of_the_carrier_is_named_and_starts_the_grace_period() {
        let (mut local, now) = (LocalNode::new(false, false), Moment::START);
        let mut set = |carrier| local.set_network(network(Link { carrier, ..link(OWN_MAC, 3) }), now);
        assert_eq!(set(true), [Profile, Addresses]);
        assert_eq!(set(true), []);
        assert_eq!(set(false), [LostCarrier(LINK), Profile]);
        assert_eq!(set(true), [Profile, GainedCarrier(LINK)]);
        assert_eq!(local.settled_at(), now + RECONFIGURATION_GRACE);
    }
}
