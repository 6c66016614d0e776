//! The log: one line for each change, and none while nothing changes.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    time::{Duration, Instant},
};

use tracing::{debug, info, warn};

use crate::{
    claims::Claims,
    model::{
        report::Status,
        service::Service,
        state::{Cause, State},
    },
    placement::{Action, Notice, Placement},
};

/// Something that keeps happening to an address is told this often at most.
const QUIET: Duration = Duration::from_secs(60);

pub struct Journal {
    dry_run: bool,
    told: BTreeSet<(IpAddr, &'static str)>,
    told_since: Instant,
}

impl Journal {
    pub fn new(dry_run: bool) -> Self {
        Journal { dry_run, told: BTreeSet::new(), told_since: Instant::now() }
    }

    pub fn tell(&mut self, action: &Action, claims: &Claims, placement: &Placement) {
        match *action {
            Action::Acquired { address, cause: Cause::Restored, .. } if !self.is_news(address, "restored") => {}
            Action::Acquired { address, cause, .. } => {
                let link =
                    placement.view().binding(address).and_then(|(link, _)| placement.view().network().link(link));
                let (verb, link) =
                    (if self.dry_run { "would bind" } else { "bound" }, link.map_or("its link", |link| &link.name));
                info!("{verb} {address} on {link}{} ({cause})", claimants(claims, address));
            }
            Action::Changed { address, ref status, was_held, published } => {
                self.changed(address, status.as_deref(), was_held, published, claims)
            }
            Action::Conflict { address, mac } if self.is_news(address, "conflict") => {
                let outcome = if placement.view().binding(address).is_some() {
                    "we keep it and announce it again"
                } else {
                    "we yield to it"
                };
                warn!("{mac} claims {address} too; {outcome}");
            }
            Action::Notice(ref notice) => tell_notice(notice),
            _ => {}
        }
    }

    pub fn faults(&self, old: Option<&Service>, new: &Service) {
        for fault in new
            .faults()
            .iter()
            .filter(|fault| new.skipped.is_none() && !old.is_some_and(|old| old.faults().contains(fault)))
        {
            warn!("Service {}: {fault}", new.key);
        }
    }

    fn changed(&self, address: IpAddr, status: Option<&Status>, was_held: bool, published: bool, claims: &Claims) {
        let released = if self.dry_run { "would release" } else { "released" };
        let Some(status) = status else {
            if was_held {
                info!("{released} {address}: no Service claims it");
            }
            return;
        };
        let (state, services) = (status.state, claimants(claims, address));
        let reason = match (state, &status.detail) {
            (State::InUse, Some(mac)) => format!("{mac} already answers for it"),
            (State::NoEligibleNode, Some(own)) => format!("{}; this one is {own}", state.meaning()),
            (State::BindFailed, Some(error)) => format!("{}: {error}", state.meaning()),
            (State::Standby, _) => "another node holds it".to_owned(),
            _ => state.meaning().to_owned(),
        };
        let verb = if was_held { released } else { "not binding" };
        match state.fix() {
            _ if state.is_held() => debug!("{address} is {state}"),
            Some(fix) if published && state != State::NodeAddress => {
                warn!("{verb} {address}{services}: {reason} ({state}); {fix}")
            }
            _ if published || was_held => info!("{verb} {address}{services}: {reason} ({state})"),
            _ => debug!("{address} is {state}"),
        }
    }

    fn is_news(&mut self, address: IpAddr, what: &'static str) -> bool {
        if self.told_since.elapsed() > QUIET {
            (self.told, self.told_since) = (BTreeSet::new(), Instant::now());
        }
        self.told.insert((address, what))
    }
}

fn tell_notice(notice: &Notice) {
    match notice {
        Notice::PeerLost { peer, link } => warn!("{peer} has stopped answering on {link}"),
        Notice::PeerBack { peer, link } => info!("{peer} answers on {link} again"),
        Notice::Port { port, master } => info!("a pool names {port}, which is a port of {master}; serving on {master}"),
        Notice::CutOff { link } => {
            warn!("no one answers on {link}; this node may be cut off, so it waits before it takes over")
        }
        Notice::EchoBlocked { peer, link } => {
            warn!(
                "{peer} is alive but does not answer ICMP echo on {link}, so failover is slower; let echo pass between nodes"
            );
        }
        Notice::LastResort(state) => warn!("serving although {} ({state}), because no other node can", state.meaning()),
    }
}

/// Reads ` for shop/web and 2 more`.
fn claimants(claims: &Claims, address: IpAddr) -> String {
    let mut services = claims.claimants(address);
    match (services.next(), services.count()) {
        (None, _) => String::new(),
        (Some(first), 0) => format!(" for {first}"),
        (Some(first), more) => format!(" for {first} and {more} more"),
    }
}
