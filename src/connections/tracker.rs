//! Follows the addresses that this node has let go of, and tells the report, the kernel and the thread what has changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    net::IpAddr,
    time::Duration,
};

use tracing::warn;

use super::{
    directory::{AddressRole, Backends, DirectoryChanges, PeerListener, ServedAddress},
    relays::{FormerHolders, HandedOver, handed_over, next_hop},
    scan::Counts,
};
use crate::{
    claims::{Claims, claimed_by},
    kubernetes::store::{Change, Cluster, Kind},
    model::{
        Name,
        connections::{ConnectionsReport, Listener, Relay, RelayChanges},
        mac::Mac,
        node::{AddressSource, Node},
        report::Report,
        service::{Service, ServiceKey},
        state::State,
    },
    placement::{Action, Event, Moment, PlacementView},
    support::text::printable,
};

/// A client that has missed the first announcement may open a connection here until the next.
const SHORTEST_DRAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct TrackerView<'a> {
    pub cluster: &'a Cluster,
    pub claims: &'a Claims,
    pub placement: PlacementView<'a>,
}

/// Call [`advance`](Self::advance) after placement's actions of a turn have been [`noted`](Self::note), and before they
/// are carried out.
#[derive(Default)]
pub struct Tracker {
    node: Name,
    /// Set if flows are replicated.
    listener: Option<Listener>,
    offered: BTreeSet<IpAddr>,
    released: BTreeMap<IpAddr, Release>,
    former_holders: FormerHolders,
    /// By this node's latest report, and by the one that peers see. They pass packets here for as long as that says so.
    written: HandedOver,
    stored: HandedOver,
    down: BTreeSet<Name>,
    relays: BTreeMap<IpAddr, Relay>,
    macs: Option<BTreeSet<Mac>>,
    peers: BTreeMap<Name, PeerListener>,
    outdated: Outdated,
    directory: DirectoryChanges,
    report_is_outdated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Release {
    /// It was handed over, and this node still serves its connections.
    Draining { since: Moment, connections: Option<u32> },
    /// It was not handed over. Its connections go on only if this node is the next to hold it.
    Unplanned,
    /// Their entries are being deleted.
    Stale,
}

/// What `advance` has to look at.
#[derive(Default)]
struct Outdated {
    addresses: BTreeSet<IpAddr>,
    services: BTreeSet<ServiceKey>,
    /// A report, a Node or a link has changed.
    peers: bool,
    /// About to be bound.
    binding: BTreeSet<IpAddr>,
}

impl Tracker {
    pub fn new(node: Name, listener: Option<Listener>) -> Tracker {
        Tracker { node, listener, ..Tracker::default() }
    }

    /// Takes in what placement is about to be told.
    pub fn observe(&mut self, event: &Event, is_synced: bool, now: Moment) {
        match event {
            Event::Report(node, Some(report)) if *node == self.node => {
                if !is_synced {
                    self.recall(report, now);
                }
                self.stored = handed_over(report);
                self.own_report_changed();
            }
            // A peer whose report was deleted is kept, as placement keeps it.
            Event::Report(node, Some(report)) => self.reported(node, handed_over(report)),
            Event::Node(..) | Event::Network(_) | Event::Synced => self.outdated.peers = true,
            _ => {}
        }
    }

    pub fn cluster_changed(&mut self, change: &Change, cluster: &Cluster) {
        match change {
            Change::Service { key, old } => {
                for service in old.as_deref().into_iter().chain(cluster.service(key)) {
                    claimed_by(service, cluster).for_each(|address| self.touch(address));
                }
                self.outdated.services.extend(self.listener.is_some().then(|| key.clone()));
            }
            Change::Endpoints(key) => self.outdated.services.extend(self.listener.is_some().then(|| key.clone())),
            Change::Settled(Kind::EndpointSlices) => self.report_is_outdated |= self.listener.is_some(),
            _ => {}
        }
    }

    pub fn note(&mut self, action: &Action, now: Moment) {
        match *action {
            Action::Bind { address, .. } => {
                self.end(address);
                self.outdated.binding.extend(self.listener.is_some().then_some(address));
                self.touch(address);
            }
            Action::Changed { address, ref status, was_held, .. } => {
                let state = status.as_ref().map(|status| status.state);
                let was_offered = self.offered.remove(&address);
                match state {
                    Some(State::Offered) => _ = self.offered.insert(address),
                    Some(State::Held) => self.end(address),
                    // A pod that is terminating may serve its connections long before another is ready.
                    Some(state) if was_offered || (was_held && state == State::NoLocalEndpoint) => {
                        _ = self.released.insert(address, Release::Draining { since: now, connections: None })
                    }
                    Some(_) if was_held => _ = self.released.entry(address).or_insert(Release::Unplanned),
                    Some(_) => {}
                    None => self.end(address),
                }
                self.touch(address);
            }
            Action::HolderChanged(address) | Action::Acquired { address, .. } => self.touch(address),
            _ => {}
        }
    }

    pub fn counted(&mut self, counts: Counts, now: Moment) {
        for (address, count) in counts {
            match self.released.get_mut(&address) {
                Some(Release::Draining { since, connections }) if count > 0 || now < *since + SHORTEST_DRAIN => {
                    self.report_is_outdated |= connections.replace(count) != Some(count);
                }
                Some(Release::Draining { .. } | Release::Stale) => self.end(address),
                Some(Release::Unplanned) | None => {}
            }
        }
    }

    /// Returns what the kernel must do before it binds anything. Call it only once the first lists are in.
    pub fn advance(&mut self, world: TrackerView) -> Option<RelayChanges> {
        let view = world.placement;
        let has_left = |node: &Name| *node != self.node && view.report_of(node).is_none();
        self.outdated.addresses.extend(self.former_holders.remove(has_left));
        let peers = view.peers().take_while(|_| !self.former_holders.is_empty()).map(|(name, ..)| name);
        let down = peers.filter(|node| view.is_down(node)).cloned().collect();
        let mut changes = RelayChanges::default();
        if take(&mut self.outdated.peers) || down != self.down {
            self.down = down;
            self.outdated.addresses.extend(self.former_holders.addresses().chain(self.released.keys().copied()));
            changes.peers = self.update_peers(view);
        }
        let mut reset = BTreeMap::new();
        for address in take(&mut self.outdated.addresses) {
            let is_kept = is_kept(address, world);
            if let Some(cause) = self.review_release(address, is_kept, view) {
                reset.entry(cause).or_insert((address, 0)).1 += 1;
            }
            let relay = self.former_holders.relay(address, &self.node, &self.down, view).filter(|_| is_kept);
            if relay != self.relays.get(&address).copied() {
                changes.relays.insert(address, relay);
                self.relays.remove(&address);
                self.relays.extend(relay.map(|relay| (address, relay)));
            }
            if self.listener.is_some()
                || self.released.get(&address).is_some_and(|release| *release != Release::Unplanned)
            {
                let served = is_kept.then(|| self.describe(address, world));
                self.directory.addresses.insert(address, served);
            }
        }
        for (cause, (address, count)) in reset {
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            warn!(%address, "the connections to {address}{others} were not kept, because {}", printable(&cause));
        }
        for key in take(&mut self.outdated.services) {
            let backends = world.cluster.service(&key).and_then(|service| backends(service, world.cluster));
            self.directory.services.insert(key, backends);
        }
        changes.awaited = take(&mut self.outdated.binding).into_iter().filter(|it| is_kept(*it, world)).collect();
        (changes != RelayChanges::default()).then_some(changes)
    }

    /// Adds this node's part to a report that is about to be written.
    pub fn complete(&mut self, report: &mut Report, cluster: &Cluster) {
        // Peers send their flows once they see it, and those are refused until the endpoints are known.
        let listener = self.listener.clone().filter(|_| cluster.has_listed(Kind::EndpointSlices));
        report.connections = Some(ConnectionsReport { listener, draining: self.draining().collect() });
        self.written = handed_over(report);
        self.own_report_changed();
    }

    /// `advance` would do more, although nothing else has happened.
    pub fn is_behind(&self) -> bool {
        self.outdated.peers
    }

    pub fn take_report_is_outdated(&mut self) -> bool {
        take(&mut self.report_is_outdated)
    }

    pub fn take_directory_changes(&mut self) -> DirectoryChanges {
        take(&mut self.directory)
    }

    pub fn draining(&self) -> impl Iterator<Item = (IpAddr, Option<u32>)> {
        self.released.iter().filter_map(|(address, release)| match release {
            Release::Draining { connections, .. } => Some((*address, *connections)),
            Release::Unplanned | Release::Stale => None,
        })
    }

    /// The report from before a restart says what this node had. What it still has is taken out again in `advance`.
    fn recall(&mut self, report: &Report, now: Moment) {
        let draining = |connections| Release::Draining { since: now, connections };
        for entry in report.entries().filter(|entry| entry.status.state.is_held()) {
            let release = if entry.status.state == State::Offered { draining(None) } else { Release::Unplanned };
            self.released.insert(entry.address, release);
        }
        let counts = report.connections.iter().flat_map(|connections| &connections.draining);
        self.released.extend(counts.map(|(address, count)| (*address, draining(*count))));
    }

    fn own_report_changed(&mut self) {
        let both = self.stored.clone().into_iter().chain(self.written.clone());
        self.reported(&self.node.clone(), both.collect());
    }

    fn reported(&mut self, node: &Name, addresses: HandedOver) {
        self.outdated.addresses.extend(self.former_holders.set(node, addresses));
        self.outdated.peers = true;
    }

    /// An address that no node is handing over matters only if flows are replicated.
    fn touch(&mut self, address: IpAddr) {
        if self.listener.is_some()
            || self.released.contains_key(&address)
            || self.former_holders.of(address).next().is_some()
        {
            self.outdated.addresses.insert(address);
        }
    }

    fn end(&mut self, address: IpAddr) {
        if let Some(release) = self.released.remove(&address).filter(|release| *release != Release::Unplanned) {
            self.report_is_outdated |= matches!(release, Release::Draining { .. });
            self.outdated.addresses.insert(address);
            self.directory.addresses.insert(address, None);
        }
    }

    /// Returns the cause if the connections of a handover turn out to be lost.
    fn review_release(&mut self, address: IpAddr, is_kept: bool, view: PlacementView) -> Option<String> {
        let release = *self.released.get(&address)?;
        if !is_kept || view.binding(address).is_some() {
            self.end(address);
            return None;
        }
        let (holder, link) = (view.holder(address)?, view.link_for(address));
        let cause = match release {
            Release::Unplanned | Release::Stale => None,
            Release::Draining { .. } if view.report_of(holder)?.connections.is_none() => {
                Some(format!("the agent on {holder} is older than this one, or runs with --keep-connections off"))
            }
            Release::Draining { .. } if next_hop(link?, address).is_none() => Some(format!(
                "this node has no address of that family on {}, to which {holder} could pass them",
                link?.name
            )),
            Release::Draining { .. } => return None,
        };
        self.report_is_outdated |= cause.is_some();
        self.released.insert(address, Release::Stale);
        cause
    }

    fn describe(&self, address: IpAddr, TrackerView { claims, placement, .. }: TrackerView) -> ServedAddress {
        let role = match self.released.get(&address) {
            _ if placement.binding(address).is_some() => AddressRole::Holder,
            Some(Release::Draining { .. }) => AddressRole::Draining,
            Some(Release::Stale) => AddressRole::Stale,
            Some(Release::Unplanned) | None => AddressRole::Standby,
        };
        ServedAddress {
            role,
            link: placement.link_for(address).map(|link| link.index),
            holder: placement.holder(address).cloned(),
            former_holders: self.former_holders.of(address).cloned().collect(),
            services: claims.claimants(address).cloned().collect(),
        }
    }

    /// Returns the peers' MACs if they have changed.
    fn update_peers(&mut self, view: PlacementView) -> Option<BTreeSet<Mac>> {
        let peers = view.peers().filter(|_| self.listener.is_some());
        let peers = peers.filter_map(|(name, node, report)| Some((name.clone(), listener_of(node, report)?))).collect();
        if peers != self.peers {
            self.peers = peers;
            self.directory.peers = Some(self.peers.clone());
        }
        let macs = view.peers().flat_map(|(.., report)| &report.profile.links).flat_map(|link| link.macs()).collect();
        (self.macs.as_ref() != Some(&macs)).then(|| self.macs.insert(macs).clone())
    }
}

/// One Service that opts out does so for all that share its address.
fn is_kept(address: IpAddr, TrackerView { cluster, claims, .. }: TrackerView) -> bool {
    let opts_out = |service: &Service| service.options.as_ref().is_some_and(|options| options.resets_connections);
    claims.is_claimed(address) && !claims.services(cluster, address).any(opts_out)
}

/// Unset for a Service that has no address of ours.
fn backends(service: &Service, cluster: &Cluster) -> Option<Backends> {
    (!service.external_ips.is_empty() || service.balancer.is_some()).then_some(())?;
    let (mut target_ports, mut endpoints) = (BTreeSet::new(), BTreeMap::new());
    for slice in cluster.slices_of(&service.key) {
        target_ports.extend(slice.ports.iter().map(|(_, port)| *port));
        endpoints.extend(slice.endpoints.iter().filter_map(|endpoint| Some((endpoint.address, endpoint.node?))));
    }
    let (target_ports, endpoints) = (Vec::from_iter(target_ports), Vec::from_iter(endpoints));
    Some(Backends { ports: service.ports.clone(), target_ports, endpoints })
}

/// A peer is reached by the first address that kubelet gives its Node, or else by one in its report.
fn listener_of(node: Option<&Node>, report: &Report) -> Option<PeerListener> {
    let Listener { port, key } = report.connections.as_ref()?.listener.clone()?;
    let listed = node.iter().flat_map(|node| &node.addresses).find(|(_, source)| *source == AddressSource::Kubelet);
    let reported = || Some(report.profile.links.iter().flat_map(|link| &link.addresses).next()?.ip());
    Some(PeerListener { address: (listed.map(|(ip, _)| *ip).or_else(reported)?, port).into(), key })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::report::Status;

    #[test]
    fn a_handover_drains_whatever_state_the_address_is_in_afterwards() {
        let address = IpAddr::from([198, 51, 100, 7]);
        for after in State::ALL.iter().copied().filter(|state| !state.is_held()) {
            let mut tracker = Tracker::new("n1".into(), None);
            for state in [State::Offered, after] {
                let status = Some(Arc::new(Status::of(state)));
                tracker.note(&Action::Changed { address, status, was_held: true, published: true }, Moment::START);
            }
            assert_eq!(Vec::from_iter(tracker.draining()), [(address, None)], "{after}");
        }
    }
}
