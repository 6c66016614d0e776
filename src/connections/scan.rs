//! Reads this node's conntrack table for the flows that outside clients have to its addresses.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use super::directory::{AddressRole, Directory};
use crate::{
    kernel::{
        conntrack::{Dump, Tracked},
        route::Routes,
    },
    model::{
        flow::{Flow, Transport},
        network::LinkIndex,
    },
};

/// A scan is followed by a pause this many times as long, which bounds its share of a core.
const REST: u32 = 20;
/// On a busy machine, most of a scan's time is spent in waiting for the processor.
const LONGEST_REST: Duration = Duration::from_secs(10);
/// The time between counts grows from the first to the second, because each new count is a write to the API server.
const COUNT_PERIODS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
/// A holder sends all its flows again this often, in case some were lost.
const REPLICATION_PERIOD: Duration = Duration::from_secs(30);
const TRIES: u8 = 5;
const REMEMBERED_CLIENTS: usize = 4_096;

/// For each address that this node has let go of, the TCP connections that it still serves.
pub type Counts = BTreeMap<IpAddr, u32>;

pub struct Scanner {
    routes: Routes,
    links_of_clients: BTreeMap<IpAddr, Option<LinkIndex>>,
    running: Option<Scan>,
    /// The earliest and the latest time for which a scan is wanted.
    requested: Option<(Instant, Instant)>,
    /// In a row.
    failures: u8,
    next_periodic: Option<Instant>,
    rests_until: Instant,
    count_period: Duration,
}

struct Scan {
    dump: Dump,
    counts: Counts,
    began: Instant,
}

impl Scanner {
    pub fn open() -> io::Result<Scanner> {
        let (links_of_clients, running, requested, failures, next_periodic) = Default::default();
        let (rests_until, count_period) = (Instant::now(), COUNT_PERIODS.0);
        Ok(Scanner {
            routes: Routes::open()?,
            links_of_clients,
            running,
            requested,
            failures,
            next_periodic,
            rests_until,
            count_period,
        })
    }

    pub fn request(&mut self, at: Instant) {
        self.requested = Some(self.requested.map_or((at, at), |(first, last)| (first.min(at), last.max(at))));
    }

    /// What a running scan has counted for the address no longer holds.
    pub fn role_changed(&mut self, address: IpAddr) {
        self.running.iter_mut().for_each(|scan| _ = scan.counts.remove(&address));
        self.count_period = COUNT_PERIODS.0;
    }

    pub fn due(&self) -> Option<Instant> {
        let requested = self.requested.map(|(first, _)| first);
        let wanted =
            self.running.as_ref().map(|scan| scan.began).or(requested.into_iter().chain(self.next_periodic).min());
        wanted.map(|at| at.max(self.rests_until))
    }

    /// Addresses that cannot be counted would drain for ever, so after a few tries they count as drained.
    pub fn failed(&mut self, directory: &Directory) -> Option<Counts> {
        self.failures = self.failures.saturating_add(1);
        (self.failures >= TRIES).then(|| zero_counts(directory))
    }

    /// Unset unless the entry is of an outside client, and for an address that this node has or had.
    ///
    /// The node's own pods reach an address without leaving the node, so a move does not concern them.
    pub fn flow_of(&mut self, directory: &Directory, entry: Tracked) -> Option<(Flow, AddressRole)> {
        let served =
            directory.addresses.get(&entry.original.destination.ip).filter(|it| it.role != AddressRole::Standby)?;
        // If the address came back, a closed entry would capture a later connection from the same port.
        let (flow, role) = match served.role {
            AddressRole::Draining | AddressRole::Stale if entry.has_closed() => {
                (entry.flow_in_any_state()?, AddressRole::Stale)
            }
            role => (entry.flow()?, role),
        };
        let client = entry.original.source.ip;
        if self.links_of_clients.len() == REMEMBERED_CLIENTS {
            self.links_of_clients.clear();
        }
        let link = *self.links_of_clients.entry(client).or_insert_with(|| self.routes.direct_link(client));
        (link.is_none() || link == served.link).then_some((flow, role))
    }

    /// Reads the next part of the table, if a scan is due. Returns the counts at its end.
    pub fn advance(
        &mut self,
        directory: &Directory,
        found: &mut Vec<(Flow, AddressRole)>,
    ) -> io::Result<Option<Counts>> {
        let began = Instant::now();
        if self.due().is_none_or(|due| due > began) {
            return Ok(None);
        }
        let mut scan = match self.running.take() {
            Some(scan) => scan,
            None => {
                let Some(counts) = self.plan(directory, began) else { return Ok(None) };
                Scan { dump: Dump::start()?, counts, began }
            }
        };
        let has_ended = scan.dump.read(|entry| {
            let Some((flow, role)) = self.flow_of(directory, entry) else { return };
            if role == AddressRole::Draining && flow.client.transport == Transport::Tcp {
                scan.counts.entry(flow.address()).and_modify(|count| *count += 1);
            }
            found.push((flow, role));
        })?;
        if !has_ended {
            self.running = Some(scan);
            return Ok(None);
        }
        let rest = (scan.began.elapsed() * REST).min(LONGEST_REST);
        (self.rests_until, self.failures) = (Instant::now() + rest, 0);
        Ok(Some(scan.counts))
    }

    /// Sets the time of the scan after this one. Unset if there is nothing to look for.
    fn plan(&mut self, directory: &Directory, now: Instant) -> Option<Counts> {
        self.links_of_clients.clear();
        let counts = zero_counts(directory);
        let holds_any = directory.addresses.values().any(|served| served.role == AddressRole::Holder);
        let period = (!counts.is_empty()).then_some(self.count_period).or(holds_any.then_some(REPLICATION_PERIOD));
        self.count_period = (self.count_period * 9 / 8).min(COUNT_PERIODS.1);
        self.next_periodic = period.map(|period| now + period);
        self.requested = self.requested.map(|(_, last)| (last, last)).filter(|(last, _)| *last > now);
        period.map(|_| counts)
    }
}

fn zero_counts(directory: &Directory) -> Counts {
    let released = directory
        .addresses
        .iter()
        .filter(|(_, served)| matches!(served.role, AddressRole::Draining | AddressRole::Stale));
    released.map(|(address, _)| (*address, 0)).collect()
}
