//! What an agent tells its peers and the commands: its links, what it holds, and what it refuses.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};

use super::{
    Name,
    bgp::{Route, RouteStage, SessionReport},
    connections::ConnectionsReport,
    network::Link,
    state::{Cause, State},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub profile: Profile,
    /// Unset if the agent keeps no connections.
    pub connections: Option<ConnectionsReport>,
    /// Its BGP sessions, by the peers' names.
    pub sessions: Vec<SessionReport>,
    /// The distinct statuses, which most addresses share.
    statuses: Vec<Status>,
    /// Sorted by address. An address that the node merely stands by for is left out.
    rows: Vec<Row>,
}

/// The part of a report that describes the node itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    /// The links that could carry an address.
    pub links: Vec<Link>,
    pub proxy_healthy: bool,
    #[serde(skip_serializing_if = "Forwarding::is_unknown")]
    pub forwarding: Forwarding,
    /// The agent's `--drain-on-cordon`, so that peers and commands judge the node by its own setting.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub drain_on_cordon: bool,
    /// Links on which the node hears no one. What it holds there yields to any other claim.
    pub cut_off: Vec<Name>,
    /// Peers that are alive but do not answer its echoes.
    pub echo_blocked: Vec<Name>,
    /// The addresses that `extip vip` holds or has reserved on the node. No Service may have them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub control_plane: BTreeSet<IpAddr>,
}

/// Whether the node forwards Services' traffic, judged by connections to the cluster IP of the API server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Forwarding {
    Works,
    /// The first checks have failed, and too few have been made to be sure.
    Unproven,
    /// The checks fail, although the node has or had a service proxy.
    Broken,
    /// The checks fail, and no service proxy has been seen on the node.
    NoProxy,
    /// No check has had a result, or the agent makes none.
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interface: Option<Name>,
    /// For `Held`, why the node took it; for `Offered`, why it lets go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// For `Offered` the successor, for `InUse` the MAC that answers, for `BindFailed` the error.
    /// For `Held`, the MAC of a foreign host that claims the address too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<Name>,
    /// Held by every node, so that a second holder is no conflict.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub every_node: bool,
    /// The node holds the address, although another node reports a claim that is at least as late.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub duplicate: bool,
    /// For `Offered`: a foreign host may yet turn out to have the address, so the successor must confirm it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub provisional: bool,
    /// Set while the node holds an address of a routed pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub route: Option<Route>,
}

/// One address in a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub address: IpAddr,
    pub status: &'a Status,
    /// Grows each time the address changes hands: of two holders, the higher took it later.
    pub term: u32,
    /// When the state began, in seconds since 1970 by the node's clock. For display only.
    pub since: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Row {
    address: IpAddr,
    status: u32,
    term: u32,
    since: u32,
}

/// Collects a report's addresses, in any order.
#[derive(Default)]
pub struct ReportBuilder<'a> {
    statuses: BTreeMap<&'a Status, u32>,
    /// Neighbours mostly share one status, which then needs no search.
    last: Option<(&'a Status, u32)>,
    rows: Vec<Row>,
}

impl Report {
    pub fn get(&self, address: IpAddr) -> Option<Entry<'_>> {
        let found = self.rows.binary_search_by_key(&address, |row| row.address).ok()?;
        Some(self.entry(&self.rows[found]))
    }

    /// The entry for `address` if the node holds it.
    pub fn holding(&self, address: IpAddr) -> Option<Entry<'_>> {
        self.get(address).filter(|entry| entry.status.state.is_held())
    }

    /// Set if the node holds `address`, and its pool is routed.
    pub fn route(&self, address: IpAddr) -> Option<&Route> {
        self.holding(address)?.status.route.as_ref()
    }

    /// True if the node holds `address`, a router has its route, and it is not about to withdraw that.
    pub fn announces(&self, address: IpAddr) -> bool {
        self.route(address).is_some_and(|it| it.stage == RouteStage::Announced && it.is_sent(address, &self.sessions))
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        self.rows.iter().map(|row| self.entry(row))
    }

    /// Each status with its entries, in the order of both.
    pub fn groups(&self) -> Vec<(&Status, impl Iterator<Item = Entry<'_>> + Clone)> {
        let mut order: Vec<u32> = (0..self.rows.len() as u32).collect();
        order.sort_by_key(|index| self.rows[*index as usize].status);
        let groups = order.chunk_by(|one, other| self.rows[*one as usize].status == self.rows[*other as usize].status);
        let entry = |index: u32| self.entry(&self.rows[index as usize]);
        groups.map(|group| (entry(group[0]).status, Vec::from(group).into_iter().map(entry))).collect()
    }

    /// The addresses whose status or term differs between two reports.
    pub fn differences<'a>(&'a self, other: &'a Report) -> impl Iterator<Item = IpAddr> {
        let their_number = |status| other.statuses.binary_search(status).ok().map(|number| number as u32);
        let renumbered: Vec<Option<u32>> = self.statuses.iter().map(their_number).collect();
        let (mut ours, mut theirs) = (self.rows.iter().peekable(), other.rows.iter().peekable());
        std::iter::from_fn(move || {
            loop {
                let rows = match (ours.peek(), theirs.peek()) {
                    (Some(our), Some(their)) if our.address == their.address => (ours.next()?, theirs.next()?),
                    (Some(our), Some(their)) if our.address > their.address => return theirs.next(),
                    _ => return ours.next().or_else(|| theirs.next()),
                };
                if (renumbered[rows.0.status as usize], rows.0.term) != (Some(rows.1.status), rows.1.term) {
                    return Some(rows.0);
                }
            }
        })
        .map(|row| row.address)
    }

    /// True if the node hears no one on the link that it holds `entry` on.
    pub fn is_cut_off(&self, entry: Entry<'_>) -> bool {
        entry.status.interface.as_ref().is_some_and(|link| self.profile.cut_off.contains(link))
    }

    fn entry(&self, row: &Row) -> Entry<'_> {
        Entry { address: row.address, status: &self.statuses[row.status as usize], term: row.term, since: row.since }
    }
}

impl<'a> ReportBuilder<'a> {
    pub fn with_capacity(addresses: usize) -> Self {
        ReportBuilder { rows: Vec::with_capacity(addresses), ..Self::default() }
    }

    pub fn add(&mut self, entry: Entry<'a>) {
        let next = self.statuses.len() as u32;
        let status = match self.last {
            Some((last, number)) if std::ptr::eq(last, entry.status) => number,
            _ => *self.statuses.entry(entry.status).or_insert(next),
        };
        self.last = Some((entry.status, status));
        self.rows.push(Row { address: entry.address, status, term: entry.term, since: entry.since });
    }

    pub fn finish(mut self, profile: Profile) -> Report {
        // Numbered in sorted order, so that equal reports compare equal however they were collected.
        let mut renumbered = vec![0; self.statuses.len()];
        for (sorted, added) in (0..).zip(self.statuses.values()) {
            renumbered[*added as usize] = sorted;
        }
        for row in &mut self.rows {
            row.status = renumbered[row.status as usize];
        }
        self.rows.sort_unstable_by_key(|row| row.address);
        self.rows.dedup_by_key(|row| row.address);
        self.rows.shrink_to_fit();
        let statuses = self.statuses.into_keys().cloned().collect();
        Report { profile, connections: None, sessions: Vec::new(), statuses, rows: self.rows }
    }
}

impl Forwarding {
    pub fn is_unknown(&self) -> bool {
        *self == Forwarding::Unknown
    }

    pub fn fails(self) -> bool {
        matches!(self, Forwarding::Broken | Forwarding::NoProxy)
    }
}

impl Status {
    pub fn of(state: State) -> Self {
        Status {
            state,
            interface: None,
            cause: None,
            detail: None,
            every_node: false,
            duplicate: false,
            provisional: false,
            route: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_the_addresses_whose_status_or_term_is_not_the_same_in_both() {
        let statuses = [State::Held, State::Offered, State::InUse].map(Status::of);
        let addresses = (0..6).map(|host| IpAddr::from([198, 51, 100, host]));
        let mut random = fastrand::Rng::with_seed(1);
        let mut report = || {
            let mut builder = ReportBuilder::default();
            for address in addresses.clone() {
                if let Some(status) = statuses.get(random.usize(..5)) {
                    builder.add(Entry { address, status, term: random.u32(..2), since: random.u32(..) });
                }
            }
            builder.finish(Profile::default())
        };
        for _ in 0..500 {
            let (old, new) = (report(), report());
            let gist = |report: &Report, address| report.get(address).map(|entry| (entry.status.state, entry.term));
            let expected = addresses.clone().filter(|address| gist(&old, *address) != gist(&new, *address));
            assert_eq!(Vec::from_iter(old.differences(&new)), Vec::from_iter(expected));
        }
    }
}
