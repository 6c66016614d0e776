//! Who holds each address, with the flicker between two nodes' reports taken out.

use std::{net::IpAddr, sync::Arc};

use super::{
    View,
    agenda::{Agenda, Tick},
};
use crate::{
    claims::{Summary, diagnosis::has_no_subnet, summarise},
    model::{Name, report::Entry, state::State},
    support::{compact::CompactMap, hash::hash_text, interner::Interner},
};

/// Lets reports that were written together arrive together.
pub const SETTLE: Tick = 50;
/// A first refusal may come from one node while another still probes.
const SHORT_GRACE: Tick = 1_000;
/// The next holder's report may come this long after the last one's.
const LONG_GRACE: Tick = 3_000;

/// The trouble of an address that is held on no node's subnet.
pub const NO_SUBNET: u32 = u32::MAX;

/// Never empty. A thin pointer, shared by all addresses that the same nodes hold.
pub type Holders = Arc<Vec<Name>>;

#[derive(Default)]
pub struct Holdings {
    known: CompactMap<IpAddr, Standing>,
    /// Addresses to look at again, each with the time from which doubtful news of it is believed.
    doubts: Agenda<IpAddr, Option<Tick>>,
    shared: Interner<Vec<Name>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub holders: Option<Holders>,
    /// As it was when the holders last changed.
    pub term: u32,
    /// A digest of the refusal or the conflict, or else [`NO_SUBNET`]; 0 if there is none.
    pub trouble: u32,
}

pub struct Transition {
    pub address: IpAddr,
    pub from: Standing,
    pub to: Standing,
}

impl Holdings {
    /// Takes things as they are, with no transitions.
    pub fn start(&mut self, view: &View) {
        for address in view.claims.addresses() {
            let standing = self.read(view, &summarise(view.cluster, address, view.agent_runs));
            self.store(address, standing);
        }
    }

    pub fn get(&self, address: IpAddr) -> Option<&Standing> {
        self.known.get(&address)
    }

    pub fn holders(&self, address: IpAddr) -> Option<&Holders> {
        self.get(address)?.holders.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &Standing)> {
        self.known.iter()
    }

    /// Something that bears on the address has changed.
    pub fn touch(&mut self, address: IpAddr, now: Tick) {
        self.doubts.hasten(address, now + SETTLE, None);
    }

    pub fn due(&self) -> Option<Tick> {
        self.doubts.due()
    }

    /// Looks at the next address that is due.
    pub fn step(&mut self, view: &View, now: Tick) -> Option<Transition> {
        let (address, _, believed_from) = self.doubts.pop(now)?;
        let from = self.get(address).cloned().unwrap_or_default();
        let (to, grace) = self.judge(view, address, &from);
        if to == from {
            return None;
        }
        let believed_from = believed_from.unwrap_or(now + grace);
        if grace > 0 && now < believed_from {
            self.doubts.set(address, believed_from, Some(believed_from));
            return None;
        }
        self.store(address, to.clone());
        Some(Transition { address, from, to })
    }

    /// How the address stands by the reports, and how long that must last to be believed.
    fn judge(&mut self, view: &View, address: IpAddr, known: &Standing) -> (Standing, Tick) {
        if !view.claims.is_claimed(address) {
            return (Standing::default(), 0);
        }
        let summary = summarise(view.cluster, address, view.agent_runs);
        let mut seen = self.read(view, &summary);
        if seen.holders != known.holders && summary.state == State::AgentDown {
            // A dead agent's report is history: it takes nothing from anyone.
            let mut holders = known.holders.iter().flat_map(|holders| holders.iter());
            let still_held = holders.any(|node| view.holding(node, address).is_some());
            seen = if still_held { known.clone() } else { Standing::default() };
        }
        let every_node = summary.source.is_some_and(|(_, entry)| entry.status.every_node);
        match (&known.holders, &seen.holders) {
            (Some(old), Some(new)) if old == new => (Standing { term: known.term, ..seen }, 0),
            (_, Some(_)) if every_node => (seen, SHORT_GRACE),
            (Some(_), Some(_)) if seen.term < known.term => (seen, LONG_GRACE),
            (_, Some(_)) => (seen, 0),
            (Some(_), None) => (seen, LONG_GRACE),
            // A refusal that pauses, as while its agent restarts, is not told again.
            (None, None) if seen.trouble == 0 => (known.clone(), 0),
            (None, None) => (seen, SHORT_GRACE),
        }
    }

    fn read(&mut self, view: &View, summary: &Summary) -> Standing {
        let Some((_, entry)) = summary.source else { return Standing::default() };
        let holders = (!summary.holders.is_empty()).then(|| self.share(&summary.holders));
        Standing { term: if holders.is_some() { entry.term } else { 0 }, holders, trouble: trouble(view, summary) }
    }

    fn share(&mut self, nodes: &[&Name]) -> Holders {
        self.shared.intern(nodes.iter().copied().cloned().collect())
    }

    fn store(&mut self, address: IpAddr, standing: Standing) {
        if standing == Standing::default() {
            self.known.remove(&address);
        } else {
            self.known.insert(address, standing);
        }
    }
}

pub fn trouble(view: &View, summary: &Summary) -> u32 {
    let Some((_, Entry { status, .. })) = summary.source else { return 0 };
    match (status.state, status.detail.as_deref()) {
        (State::Offered, _) | (State::Held, None)
            if has_no_subnet(view.cluster, view.claims, summary, view.agent_runs) =>
        {
            NO_SUBNET
        }
        (State::Offered | State::Standby | State::Pending, _) | (State::Held, None) => 0,
        (state, detail) => {
            (hash_text(&format!("{state} {}", detail.unwrap_or_default())) as u32).clamp(1, NO_SUBNET - 1)
        }
    }
}
