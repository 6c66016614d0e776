//! Sends the replies of a pool's addresses back by the link that the requests came in on. See docs/vlans.md.
//!
//! Replies are routed before NAT is undone, so their source does not show which address they belong to. Instead each
//! gateway has a number: `marking` puts it on connections and their replies, and `routing` gives it a routing table.

mod marking;
mod numbers;
mod routing;

use std::{
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use self::{
    marking::Marking,
    numbers::{Gateway, Numbers},
};
use super::{host::NodeNetwork, requests::RouteSocket};
use crate::{
    kernel::netlink::Readiness,
    model::{
        gateway::{MarkMask, Replies},
        network::LinkIndex,
    },
    support::backoff::Attempts,
};

/// The least time between two repairs, so that a network manager that keeps undoing them costs little.
const REPAIR_PAUSE: Duration = Duration::from_millis(250);

pub struct Gateways {
    mask: MarkMask,
    numbers: Numbers,
    kernel: RouteSocket,
    /// Opened when the first gateway is needed. Most nodes never have one.
    marking: Option<Marking>,
    repair_at: Option<Instant>,
    last_repair: Instant,
    retries: Attempts,
    failures: u32,
}

/// Removes all our routes, rules and marking tables.
pub fn remove() -> io::Result<()> {
    routing::apply(&mut RouteSocket::open()?, MarkMask::DEFAULT, &[], &NodeNetwork::default())?;
    // A kernel without nftables has no table either.
    Marking::open().map_or(Ok(()), |mut marking| marking.apply(MarkMask::DEFAULT, &Numbers::default()))
}

impl Gateways {
    /// Takes over what an earlier agent left for the addresses that are still bound, so that no reply is misrouted.
    pub fn start(mask: MarkMask, is_bound: impl Fn(IpAddr) -> bool) -> io::Result<Gateways> {
        let (mut kernel, mut numbers, now) = (RouteSocket::open()?, Numbers::new(mask.capacity()), Instant::now());
        let found = routing::gateways(&mut kernel).unwrap_or_default();
        let has_leftovers = !found.is_empty() || routing::has_rules(&mut kernel).unwrap_or(false);
        let mut marking = has_leftovers.then(Marking::open).and_then(Result::ok);
        if let Some(marking) = &mut marking {
            for (gateway, number) in found {
                let addresses = marking.addresses(gateway, number).unwrap_or_default();
                numbers.adopt(gateway, number, addresses.into_iter().filter(|address| is_bound(*address)));
            }
        }
        let retries = Attempts::new(REPAIR_PAUSE * 2, Duration::from_secs(60));
        let repair_at = has_leftovers.then_some(now);
        Ok(Gateways { mask, numbers, kernel, marking, repair_at, last_repair: now, retries, failures: 0 })
    }

    /// Takes effect at the next [`Gateways::commit`].
    pub fn set(&mut self, address: IpAddr, link: LinkIndex, replies: Replies) {
        let router = match replies {
            Replies::Unchanged => self.numbers.gateway_of(address).map(|gateway| gateway.router),
            Replies::AsTheNodeRoutes => None,
            Replies::Via(router) => Some(router),
        };
        self.numbers.set(address, router.map(|router| Gateway { link, router }));
    }

    pub fn release(&mut self, address: IpAddr) {
        self.numbers.set(address, None);
    }

    /// Brings the kernel up to date: what was set since the last call, and any repair that is due.
    pub fn commit(&mut self, host: &NodeNetwork, routes_may_have_changed: bool) {
        let now = Instant::now();
        let is_damaged = self.marking.as_mut().is_some_and(Marking::is_damaged);
        if !self.numbers.is_empty() && (is_damaged || routes_may_have_changed) {
            self.repair_at.get_or_insert(self.last_repair + REPAIR_PAUSE);
        }
        let changes = self.numbers.take_changes();
        for Gateway { router, link } in changes.left_without {
            warn!(
                interface = %host.link_name(link),
                "replies cannot leave by the gateway {router}: --gateway-mark {} has room for {} gateways of a family \
                 on a node; give it more bits",
                self.mask,
                self.mask.capacity()
            );
        }
        let edit = |marking: &mut Marking| marking.edit(&changes.edits).is_ok();
        let is_edited = changes.edits.is_empty() || (!changes.renumbered && self.marking.as_mut().is_some_and(edit));
        if changes.renumbered || !is_edited || self.repair_at.is_some_and(|due| due <= now) {
            self.repair(host);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.repair_at
    }

    pub fn readiness(&self) -> Option<&Readiness> {
        self.marking.as_ref().map(|marking| &marking.readiness)
    }

    fn repair(&mut self, host: &NodeNetwork) {
        let outcome = self.rewrite(host);
        self.last_repair = Instant::now();
        self.repair_at = outcome.is_err().then(|| self.last_repair + self.retries.pause());
        // A single failure may be a link that has just gone down, whose addresses are about to leave.
        match (outcome, self.failures) {
            (Ok(()), failures) => {
                if failures > 1 {
                    info!("replies leave by their pools' gateways again");
                }
                self.failures = 0;
                self.retries.reset();
            }
            (Err(error), failures) => {
                if failures == 1 {
                    warn!(
                        cause = %error,
                        "cannot route replies by a pool's gateway, so its clients may get none: {error}; retrying"
                    );
                }
                self.failures = failures.saturating_add(1);
            }
        }
    }

    fn rewrite(&mut self, host: &NodeNetwork) -> io::Result<()> {
        let routed = routing::apply(&mut self.kernel, self.mask, &self.numbers.gateways(), host);
        let marking = match &mut self.marking {
            Some(marking) => marking,
            none => none.insert(Marking::open()?),
        };
        marking.apply(self.mask, &self.numbers).and(routed)
    }
}
