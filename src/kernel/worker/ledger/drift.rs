//! Takes in what the kernel says: notifications, and the full comparison.

use std::{collections::BTreeSet, time::Instant};

use ipnetwork::IpNetwork;

use super::{Held, Ledger, Report, Want};
use crate::{
    kernel::worker::{
        facts::{Address, Event, Interface, Slot},
        host::subnet,
        mark::Mark,
    },
    model::network::LinkIndex,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stale {
    pub links: bool,
    pub addresses: bool,
    pub routes: bool,
}

impl Stale {
    pub const EVERYTHING: Stale = Stale { links: true, addresses: true, routes: true };
}

/// What the latest dump showed of an address of ours.
#[derive(Clone, Copy, Default)]
pub(super) struct Sighting {
    seen: bool,
    secondary: bool,
    ahead: bool,
}

/// A dump of addresses in progress. Dropping it, as after an interrupted dump, concludes nothing from absence.
pub struct Comparison<'a> {
    ledger: &'a mut Ledger,
    now: Instant,
    own: BTreeSet<Slot>,
    own_subnets: BTreeSet<(LinkIndex, IpNetwork)>,
    links_with_own: BTreeSet<LinkIndex>,
    links_with_ours: BTreeSet<LinkIndex>,
}

impl Ledger {
    pub fn observe(&mut self, event: Event, now: Instant) {
        match event {
            Event::Link(link) => {
                let Some(before) = self.host.set_link(link.clone()) else { return };
                // The kernel drops IPv4 routes in silence when their link goes down or their source goes away.
                self.stale.routes |= before.carrier != link.carrier && self.host.is_routed_over(link.index);
                // Whether an address is a service proxy's copy depends on its link.
                self.stale.addresses |= before.dummy != link.dummy || (link.dummy && before.up != link.up);
            }
            Event::LinkGone(index) => self.link_gone(index),
            Event::Address(address) if self.host.link(address.slot.link).is_none() => {}
            Event::Address(address) if self.is_ours(address) => self.saw_ours(address, now),
            Event::Address(address) => {
                if self.saw_foreign(address) {
                    self.own_address_changed(address.slot);
                }
            }
            Event::AddressGone(slot) if self.host.remove_address(slot) => self.own_address_changed(slot),
            Event::AddressGone(_) if self.settings.dry_run => {}
            Event::AddressGone(slot) => self.vanished(slot, now),
            Event::RoutesChanged => self.stale.routes = true,
        }
    }

    pub fn compare_links(&mut self, links: Vec<Interface>) {
        let mut missing = self.host.link_indices();
        for link in links {
            missing.remove(&link.index);
            self.host.set_link(link);
        }
        missing.into_iter().for_each(|index| self.link_gone(index));
    }

    pub fn compare_addresses(&mut self, now: Instant) -> Comparison<'_> {
        self.held.iter_mut().for_each(|(_, held)| held.sighting = Sighting::default());
        Comparison {
            ledger: self,
            now,
            own: BTreeSet::new(),
            own_subnets: BTreeSet::new(),
            links_with_own: BTreeSet::new(),
            links_with_ours: BTreeSet::new(),
        }
    }

    /// Someone else removed a copy of ours, or it expired.
    pub(super) fn vanished(&mut self, slot: Slot, now: Instant) {
        // A link that goes down takes its IPv6 addresses along, and that is no one's doing.
        let link_is_up = self.host.link(slot.link).is_some_and(|link| link.carrier);
        // The kernel drops a link's IPv4 routes with its last IPv4 address.
        if self.held.contains_key(&slot) && self.is_last_ipv4_on_link(slot) {
            self.emptied_links.insert(slot.link);
            self.stale.routes = true;
        }
        if self.drop_copy(slot) && link_is_up && self.fights.lost(slot.address, now) {
            let (address, link) = (slot.address, self.host.link_name(slot.link));
            self.reports.push_back(Report::Warning(format!(
                "something keeps removing {address} from {link}, so it is put back more slowly; stop whatever keeps \
                 reconfiguring {link}, such as `networkctl reconfigure` or `nmcli connection up`, and leave \
                 systemd-networkd's KeepConfiguration unset"
            )));
        }
    }

    /// Returns whether the address was lost with this copy.
    fn drop_copy(&mut self, slot: Slot) -> bool {
        if self.held.remove(&slot).is_none() {
            return false;
        }
        let Some(want) = self.wanted.get(&slot.address) else { return false };
        let lost = !want.create && (want.slot(slot.address) == slot || self.copies(slot.address).next().is_none());
        if lost {
            self.lose(slot.address);
        }
        lost
    }

    fn link_gone(&mut self, index: LinkIndex) {
        self.stale.routes |= self.host.is_routed_over(index);
        self.host.remove_link(index);
        let gone: Vec<Slot> = self.held.keys().filter(|slot| slot.link == index).collect();
        gone.into_iter().for_each(|slot| _ = self.drop_copy(slot));
    }

    fn is_ours(&self, address: Address) -> bool {
        match address.mark {
            Mark::None => false,
            Mark::Both => true,
            Mark::MetricOnly => !self.kernel_keeps_protocol,
            // If we have seen it with the metric, or as the node's, then it is not an earlier agent's.
            Mark::ProtocolOnly => {
                self.held.get(&address.slot).map_or(!self.host.has_address(address.slot), |held| held.lacks_metric)
            }
        }
    }

    fn saw_ours(&mut self, address: Address, now: Instant) {
        let slot = address.slot;
        // A dry run holds its addresses in its mind only; those in the kernel may be a real agent's.
        if self.started && self.settings.dry_run {
            return;
        }
        let sighting = Sighting { seen: true, secondary: address.secondary, ahead: false };
        let at_most = self.tick_after(now, address.lifetime);
        let at_least = self.tick_after(now, address.lifetime.map(|seconds| seconds.saturating_sub(1)));
        if let Some(held) = self.held.get_mut(&slot) {
            held.sighting = sighting;
            // News can be old, so it never extends an expiry. The extra tick is for the time that a dump takes.
            if held.expires() == address.lifetime.is_some() && held.until <= at_most.saturating_add(1) {
                return;
            }
        }
        self.held
            .insert(slot, Held { sighting, lacks_metric: address.mark == Mark::ProtocolOnly, ..Held::until(at_least) });
        self.host.remove_address(slot);
        if self.started {
            self.reconsider(slot.address);
        } else if !self.wants(slot.address) {
            let expires = address.lifetime.is_some();
            let found = Want { link: slot.link, prefix: slot.prefix, expires, create: false, answer: false };
            self.wanted.insert(slot.address, found);
        }
    }

    /// Returns whether this is news.
    fn saw_foreign(&mut self, address: Address) -> bool {
        // A replace by someone else has wiped our mark.
        self.drop_copy(address.slot);
        if self.host.is_proxy_copy(address) {
            self.stale.addresses |= self.host.note_proxy_copy(address);
            self.host.remove_address(address.slot)
        } else {
            self.host.set_address(address)
        }
    }

    fn own_address_changed(&mut self, slot: Slot) {
        if slot.address.is_ipv4() {
            self.stale.routes |= self.host.is_routed_over(slot.link);
            // Only a dump shows whether ours are now ahead of the node's.
            self.stale.addresses |= self.holds_ipv4_on(slot.link, None);
        }
    }
}

impl Comparison<'_> {
    pub fn see(&mut self, address: Address) {
        let slot = address.slot;
        let Some(loopback) = self.ledger.host.link(slot.link).map(|link| link.loopback) else { return };
        if self.ledger.is_ours(address) {
            self.ledger.saw_ours(address, self.now);
            if slot.address.is_ipv4() {
                self.links_with_ours.insert(slot.link);
            }
            return;
        }
        self.ledger.saw_foreign(address);
        if !self.ledger.host.has_address(slot) {
            return;
        }
        self.own.insert(slot);
        if slot.address.is_ipv4() && address.global && !loopback && self.own_subnets.insert((slot.link, subnet(slot))) {
            let first = self.links_with_own.insert(slot.link);
            if self.links_with_ours.contains(&slot.link) {
                self.note_those_ahead_of(slot, first);
            }
        }
    }

    pub fn finish(self) {
        let ledger = self.ledger;
        ledger.host.keep_addresses(&self.own);
        if std::mem::replace(&mut ledger.started, true) && ledger.settings.dry_run {
            return;
        }
        let mut remarkable = Vec::new();
        for (slot, held) in ledger.held.iter_mut() {
            held.misplaced = held.sighting.ahead;
            if held.misplaced || !held.sighting.seen {
                remarkable.push((slot, held.sighting.seen));
            }
        }
        for (slot, seen) in remarkable {
            if seen { ledger.reconsider(slot.address) } else { ledger.vanished(slot, self.now) }
        }
    }

    /// The kernel takes a link's first address as the source, or the first whose subnet holds the next hop.
    fn note_those_ahead_of(&mut self, own: Slot, first_on_link: bool) {
        let ours = self.ledger.held.iter_mut().take_while(|(slot, _)| slot.address.is_ipv4());
        for (slot, Held { sighting, .. }) in ours.filter(|(slot, held)| slot.link == own.link && held.sighting.seen) {
            let shadows = slot.cidr().contains(own.address) && (slot.prefix == own.prefix || !sighting.secondary);
            sighting.ahead |= first_on_link || shadows;
        }
    }
}
