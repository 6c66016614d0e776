//! The port guard: an nftables table that lets only a Service's ports, and ICMP, in through its address.
//!
//! `policy` knows what the table's sets should hold, and is pure; `rules` spells out the table; `table`
//! talks to the kernel. This file keeps the table up to date. No failure here stops an address being served.

mod policy;
mod rules;
mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::Context;
use tracing::{info, warn};

pub use self::policy::Port;
use self::{
    policy::{ElementEdit, Policy},
    table::GuardTable,
};
use crate::{
    kernel::{netlink::Readiness, nftables::Damage},
    support::backoff::Backoff,
};

/// The least time between two repairs, after a change to our table and after missed notifications.
const PAUSE_IF_CHANGED: Duration = Duration::from_millis(250);
const PAUSE_IF_UNSURE: Duration = Duration::from_secs(5);
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };
/// Changes to our table are reported again only after it has been left alone this long.
const QUIET: Duration = Duration::from_secs(600);

pub struct Guard {
    policy: Policy,
    table: GuardTable,
    readiness: Readiness,
    damage: Option<Damage>,
    last_repair: Instant,
    /// How many times in a row the kernel has refused our table.
    failures: u32,
    last_changed: Option<Instant>,
}

/// Tries the whole table in a transaction that is never committed.
pub fn supported() -> anyhow::Result<()> {
    GuardTable::open()
        .and_then(|mut table| table.validate())
        .context("the kernel refuses the port guard's nftables table")
}

/// Removes our table, if there is one.
pub fn remove() -> anyhow::Result<()> {
    let Ok(mut table) = GuardTable::open() else { return Ok(()) };
    table.remove().context("cannot remove the nftables table \"inet extip\"")
}

impl Guard {
    /// Takes over the table as an earlier agent left it, keeping the entries of the addresses that are still bound.
    pub fn start(bound: impl Fn(IpAddr) -> bool, own: BTreeSet<IpAddr>) -> Option<Guard> {
        let opened = GuardTable::open().and_then(|mut table| Ok((table.listen()?, table)));
        let (readiness, mut table) =
            opened.inspect_err(|error| warn_unguarded(error, " and restart the agent")).ok()?;
        let mut policy = Policy::default();
        // Whatever cannot be read is set again by the first order for its address.
        table.elements(|element| policy.adopt(element, &bound)).ok();
        policy.exempt(own);
        let last_repair = Instant::now();
        let mut guard = Guard { policy, table, readiness, damage: None, last_repair, failures: 0, last_changed: None };
        guard.repair();
        Some(guard)
    }

    /// `None` stops filtering the address. Takes effect at the next [`Guard::commit`].
    pub fn set(&mut self, address: IpAddr, open: Option<&[Port]>) {
        self.policy.set(address, open);
    }

    /// Names the node's own addresses, which are never filtered.
    pub fn exempt(&mut self, own: BTreeSet<IpAddr>) {
        self.policy.exempt(own);
    }

    /// Brings the kernel up to date: what was set since the last call, and any repair that is due.
    pub fn commit(&mut self) {
        self.damage = self.damage.max(self.table.damage());
        if self.failures > 0 {
            self.policy.forget_edits();
        } else if self.policy.has_edits()
            && (self.damage == Some(Damage::Changed) || self.table.edit(self.policy.take_edits()).is_err())
        {
            return self.repair();
        }
        self.damage = self.damage.max(self.table.damage());
        if self.next_due().is_some_and(|due| due <= Instant::now()) {
            self.repair();
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        let pause =
            self.damage.map(|damage| if damage == Damage::Changed { PAUSE_IF_CHANGED } else { PAUSE_IF_UNSURE });
        let retry = self.failures.checked_sub(1).map(|earlier| RETRY.span(earlier));
        retry.or(pause).map(|pause| self.last_repair + pause)
    }

    /// Returns when the node's rule set may have changed.
    pub async fn wait_for_change(&self) -> io::Result<()> {
        self.readiness.wait().await
    }

    fn repair(&mut self) {
        if self.damage.take() == Some(Damage::Changed)
            && self.last_changed.replace(Instant::now()).is_none_or(|last| last.elapsed() > QUIET)
        {
            warn!("something changed or flushed the nftables table \"inet extip\"; restoring the port guard");
        }
        self.policy.forget_edits();
        let result = self.rewrite();
        match &result {
            Ok(()) if self.failures > 0 => info!("the port guard is in place now"),
            Err(error) if self.failures == 0 => warn_unguarded(error, ""),
            _ => {}
        }
        self.failures = if result.is_ok() { 0 } else { self.failures.saturating_add(1) };
        self.last_repair = Instant::now();
    }

    /// Leaves correct entries in place, so that an intact table filters without a gap.
    fn rewrite(&mut self) -> io::Result<()> {
        self.table.install()?;
        let mut surplus = BTreeSet::new();
        self.table.elements(|element| surplus.extend((!self.policy.includes(element)).then_some(element)))?;
        self.table
            .edit(self.policy.elements().map(ElementEdit::Add).chain(surplus.into_iter().map(ElementEdit::Delete)))
    }
}

fn warn_unguarded(error: &io::Error, and_then: &str) {
    warn!(
        cause = %error,
        "no port guard: nftables refused our table ({error}); addresses are served, and expose this node's own \
         ports; load the nf_tables, nft_ct and nft_fib_inet modules{and_then}, or set --port-guard=off"
    );
}
