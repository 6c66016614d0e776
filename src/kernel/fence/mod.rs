//! The fence: nftables rules by which a peer can stop this kernel from claiming an address once the agent is gone.
//!
//! `rules` spells out the tables, and `table` writes one. This file runs them on a thread of their own, because a
//! transaction waits for every other program's, and no binding may wait for the fence. While an agent runs no fence is
//! valid, so every write lifts them all.

mod rules;
mod table;

use std::{
    io,
    net::IpAddr,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::Context;
use tracing::warn;

pub use self::table::Fenceable;
use self::{
    rules::{ARP, NDP},
    table::FenceTable,
};
use crate::kernel::nftables::Nftables;

/// Requests are gathered for this long. That limits the rate of transactions, and lets the frame that the agent has
/// just seen reach the rule whose effect is to be undone.
const PAUSE: Duration = Duration::from_millis(20);
/// The least time between two full comparisons with the kernel, which also try again a table that it has refused.
const COMPARISON_INTERVAL: Duration = Duration::from_secs(60);

/// The worker's handle. Dropping it ends the thread, and leaves the tables in place.
pub struct Fence(mpsc::Sender<FenceRequest>);

enum FenceRequest {
    Set(IpAddr, Option<Fenceable>),
    Lift,
}

impl Fence {
    /// Takes over the tables as an earlier agent left them. `lifetime` is that of the addresses that expire.
    ///
    /// Nothing is written before the first request. An agent that fails as it starts must leave the fences in place.
    pub fn start(bound: impl Iterator<Item = (IpAddr, Fenceable)>, lifetime: Duration) -> io::Result<Fence> {
        let (requests, receiver) = mpsc::channel();
        let found = bound.map(|(address, how)| FenceRequest::Set(address, Some(how))).collect();
        std::thread::Builder::new().name("fence".into()).spawn(move || run(found, &receiver, lifetime))?;
        Ok(Fence(requests))
    }

    /// `None` says that the address is not ours, so that it cannot be fenced.
    pub fn set(&self, address: IpAddr, how: Option<Fenceable>) {
        _ = self.0.send(FenceRequest::Set(address, how));
    }

    pub fn lift(&self) {
        _ = self.0.send(FenceRequest::Lift);
    }
}

/// Removes our tables, if there are any.
pub fn remove() -> anyhow::Result<()> {
    let Ok(mut nftables) = Nftables::open() else { return Ok(()) };
    let removed = [ARP, NDP].into_iter().try_for_each(|protocol| nftables.remove(protocol.table));
    removed.context("cannot remove the nftables tables \"extip-fence\"")
}

fn run(mut found: Vec<FenceRequest>, requests: &mpsc::Receiver<FenceRequest>, lifetime: Duration) {
    let mut tables = [ARP, NDP].map(|protocol| FenceTable::new(protocol, lifetime));
    let (mut nftables, mut next_comparison) = (Nftables::open(), Instant::now());
    let (mut is_needed, mut has_warned) = (false, false);
    while let Ok(first) = requests.recv() {
        std::thread::sleep(PAUSE);
        for request in std::mem::take(&mut found).into_iter().chain([first]).chain(requests.try_iter()) {
            if let FenceRequest::Set(address, how) = request {
                is_needed |= how.is_some();
                tables.iter_mut().for_each(|table| table.set(address, how));
            }
        }
        let compare = next_comparison <= Instant::now();
        if compare {
            next_comparison = Instant::now() + COMPARISON_INTERVAL;
        }
        let failure = match &mut nftables {
            Ok(nftables) => {
                let results = tables.each_mut().map(|table| table.commit(nftables, compare));
                results.into_iter().find_map(Result::err).map(|error| error.to_string())
            }
            Err(error) => {
                tables = [ARP, NDP].map(|protocol| FenceTable::new(protocol, lifetime));
                Some(error.to_string())
            }
        };
        if let Some(cause) = failure.filter(|_| is_needed && !has_warned) {
            has_warned = true;
            warn!(
                %cause,
                "peers cannot fence this node: nftables refused a table \"extip-fence\" ({cause}); if this agent \
                 dies, its addresses stay here until they expire; the kernel needs nf_tables with its arp and ip6 families"
            );
        }
    }
}
