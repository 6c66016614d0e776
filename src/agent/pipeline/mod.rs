//! Carries each change in the cluster through the claims to placement. No I/O happens here.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, net::IpAddr};

use tracing::warn;

use super::surroundings::Fact;
use crate::{
    claims::{self, AddressFilter, Claims},
    kernel::worker::WorkerUpdate,
    kubernetes::store::{Change, Cluster, Kind},
    model::{Name, network::Network, state::State},
    placement::{Event, Moment, Placement},
    support::text::printable,
};

pub struct Pipeline {
    pub cluster: Cluster,
    pub claims: Claims,
    pub placement: Placement,
    pub address_filter: AddressFilter,
    pub now: Moment,
    /// Seconds since 1970.
    pub wall_clock: u32,
    /// Held addresses whose Services changed, so that their ports may have.
    pub touched: Vec<IpAddr>,
    node: Name,
    knows_proxy: bool,
    knows_api_server: bool,
    synced: bool,
    /// Addresses whose last claim went during a list. A later page may claim them again.
    in_limbo: BTreeSet<IpAddr>,
}

impl Pipeline {
    pub fn new(node: Name, placement: Placement, address_filter: AddressFilter) -> Self {
        Pipeline {
            cluster: Cluster::default(),
            claims: Claims::default(),
            placement,
            address_filter,
            now: Moment::START,
            wall_clock: 0,
            touched: Vec::new(),
            node,
            knows_proxy: false,
            knows_api_server: false,
            synced: false,
            in_limbo: BTreeSet::new(),
        }
    }

    /// Until the first lists are in, nothing is bound and nothing released.
    pub fn is_synced(&self) -> bool {
        self.synced
    }

    /// The kernel or the Node object shows it as this node's own address.
    pub fn is_own(&self, address: IpAddr) -> bool {
        let mut listed = self.cluster.nodes.get(&self.node).into_iter().flat_map(|node| &node.addresses);
        listed.any(|(own, _)| *own == address) || self.placement.view().network().owner_of(address).is_some()
    }

    pub fn tell(&mut self, event: Event) {
        self.placement.handle(self.now, event);
    }

    pub fn changed(&mut self, change: &Change) {
        match change {
            Change::Service { key, old } => {
                let addresses = self.claims.update(&self.cluster, key, old.as_deref());
                self.reconsider(addresses);
            }
            Change::Endpoints(key) => {
                let service = self.cluster.services.get(key).filter(|service| service.needs_endpoints());
                let addresses: Vec<IpAddr> =
                    service.iter().flat_map(|service| claims::claimed_by(service, &self.cluster)).collect();
                if service.is_some_and(|service| service.unproxied().is_some()) {
                    self.reconsider(addresses);
                } else {
                    addresses.into_iter().for_each(|address| self.want(address));
                }
            }
            Change::Pool { rules_changed: true } => {
                let addresses = self.claims.follow_pools(&self.cluster);
                self.reconsider(addresses);
            }
            Change::Node(name) => {
                self.tell(Event::Node(name.clone(), self.cluster.nodes.get(name).cloned()));
                if self.synced {
                    self.learn_node_addresses();
                }
            }
            Change::Heartbeat(node) => {
                if let Some(heartbeat) = self.cluster.heartbeats.get(node) {
                    self.tell(Event::Heartbeat(node.clone(), heartbeat.timeout));
                }
            }
            Change::ReportError(node) => self.tell_staleness(node),
            Change::Report { node, .. } => self.report_changed(node),
            Change::Settled(Kind::EndpointSlices) => {
                self.want_all();
                self.try_to_sync();
                self.reconsider(self.of_other_proxies().collect::<Vec<_>>());
            }
            Change::Settled(kind) => {
                // A new list may follow a restore of etcd from a backup.
                if *kind == Kind::Leases {
                    self.tell(Event::RewriteReport);
                }
                if *kind == Kind::Nodes {
                    self.want_all();
                }
                self.try_to_sync();
                let limbo = std::mem::take(&mut self.in_limbo);
                self.reconsider(limbo);
            }
            _ => {}
        }
    }

    pub fn learn(&mut self, fact: Fact) {
        match fact {
            Fact::ProxyHealthy(healthy) => {
                self.knows_proxy = true;
                self.tell(Event::ProxyHealth(healthy));
            }
            Fact::ApiServer(addresses) => {
                self.knows_api_server = true;
                let before = BTreeSet::from_iter(std::mem::replace(&mut self.address_filter.api_server, addresses));
                self.reconsider(&before ^ &self.address_filter.api_server.iter().copied().collect());
            }
        }
        self.try_to_sync();
    }

    pub fn kernel_changed(&mut self, notice: WorkerUpdate) {
        match notice {
            WorkerUpdate::Network(network) => self.network_changed(network),
            WorkerUpdate::Bound(address) => self.tell(Event::Bound(address)),
            WorkerUpdate::Failed { address, error } => self.tell(Event::BindFailed(address, printable(&error).into())),
            WorkerUpdate::Lost(address) => self.tell(Event::Lost(address)),
            WorkerUpdate::Load { .. } => {}
        }
    }

    pub fn network_changed(&mut self, network: Network) {
        let filter_inputs = |network: &Network| -> Vec<_> {
            let links = network.links.iter().filter(|link| !link.addresses.is_empty() || !link.gateways.is_empty());
            links.map(|link| (link.addresses.clone(), link.gateways.clone())).collect()
        };
        let matters = filter_inputs(&network) != filter_inputs(self.placement.view().network());
        self.tell(Event::Network(network));
        if matters {
            self.want_all();
        }
    }

    fn try_to_sync(&mut self) {
        let others =
            [Kind::Nodes, Kind::Leases, Kind::AddressPools].into_iter().all(|kind| self.cluster.is_settled(kind));
        if self.synced
            || !(self.cluster.has_listed(Kind::Services) && others && self.knows_proxy && self.knows_api_server)
        {
            return;
        }
        // A restart must not close a port that a hostNetwork endpoint serves.
        if !self.cluster.is_settled(Kind::EndpointSlices) && self.of_other_proxies().next().is_some() {
            return;
        }
        self.learn_node_addresses();
        self.synced = true;
        self.tell(Event::Synced);
        let adopted: Vec<IpAddr> = self.placement.view().addresses().collect();
        self.want_all();
        self.reconsider(adopted);
    }

    /// The addresses of the Services that kube-proxy skips.
    fn of_other_proxies(&self) -> impl Iterator<Item = IpAddr> {
        let services = self.cluster.services.values().filter(|service| service.unproxied().is_some());
        services.flat_map(|service| claims::claimed_by(service, &self.cluster))
    }

    fn report_changed(&mut self, node: &Name) {
        let published = self.cluster.reports.get(node);
        let report = published.map(|published| published.report.clone());
        if *node == self.node {
            self.tell(Event::Moves(published.map(|published| published.moves.clone()).unwrap_or_default()));
        }
        self.tell(Event::Report(node.clone(), report));
        self.tell_staleness(node);
    }

    fn tell_staleness(&mut self, node: &Name) {
        let stale = self.cluster.heartbeats.get(node).is_some_and(|heartbeat| heartbeat.report_error.is_some());
        self.tell(Event::ReportStale(node.clone(), stale));
    }

    fn learn_node_addresses(&mut self) {
        let changed = self
            .address_filter
            .learn_nodes(&self.cluster, |address, node| self.placement.view().is_mistaken_by(node, address));
        for &address in changed.iter().filter(|address| self.claims.is_claimed(**address)) {
            if let Some(mistake) = self.address_filter.mistaken(address) {
                let (node, setting) = (&mistake.node, mistake.source.setting_to_pin());
                warn!(
                    "Node {node} reports {address} as its own, but it is a Service's and we keep serving it; pin {setting}"
                );
            }
        }
        self.reconsider(changed);
    }

    fn reconsider(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        if !self.synced {
            return;
        }
        for address in addresses {
            if self.claims.is_claimed(address) {
                self.want(address);
                self.touched.extend(self.placement.view().binding(address).map(|_| address));
            } else if self.cluster.is_listing(Kind::Services) || self.cluster.is_listing(Kind::AddressPools) {
                self.in_limbo.insert(address);
            } else {
                self.tell(Event::Unwanted(address));
            }
        }
    }

    fn want_all(&mut self) {
        for address in self.claims.addresses().collect::<Vec<_>>() {
            self.want(address);
        }
    }

    fn want(&mut self, address: IpAddr) {
        if !self.synced {
            return;
        }
        let proxied = self.claims.services(&self.cluster, address).any(|service| service.is_proxied());
        let refusal = self
            .address_filter
            .refusal(address, self.placement.view().network())
            .or((!proxied).then_some(State::NotProxied));
        self.tell(Event::Wanted(
            address,
            refusal.map_or_else(|| Ok(claims::rules(&self.cluster, &self.claims, address)), Err),
        ));
    }
}
