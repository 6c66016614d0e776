//! The worker's loop: take orders, make changes, report, sleep.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use tokio::sync::{mpsc, oneshot};
use tracing::{info, warn};

use super::{
    Found, Notice, OpenPorts, Order, Settings, check_kernel,
    gateways::Gateways,
    ledger::{Ledger, Report, Stale},
    mirror::{DUMP_PAUSE, Mirror},
};
use crate::{
    kernel::{
        guard::{self, Guard},
        netlink::Doorbell,
    },
    model::{Name, network::Network},
    support::text::printable,
};

/// Orders are taken this many at a time, so that a backlog stays in the outbox, where it merges.
const BATCH: usize = 128;
/// Changes are made for this long before their notices go out and new orders are looked at.
const SLICE: Duration = Duration::from_millis(1);
const RENEWAL_PAUSE: Duration = Duration::from_millis(3);
const LOAD_INTERVAL: Duration = Duration::from_secs(1);
const NAMES_SHOWN: usize = 24;
/// The master of all of Open vSwitch's ports. It is always down, and does not say which bridge they are in.
const OPEN_VSWITCH: &str = "ovs-system";

type Outlet = mpsc::Sender<anyhow::Result<Notice>>;

struct Thread {
    news: Doorbell,
    mirror: Mirror,
    guard: Option<Guard>,
    /// Unset in a dry run.
    gateways: Option<Gateways>,
    inbox: mpsc::Receiver<Order>,
    outlet: Outlet,
    /// The names given by `--iface`.
    interfaces: Vec<Name>,
    network: Network,
    resync: Option<Duration>,
    next_resync: Option<Instant>,
    next_renewal: Instant,
    load: (usize, u64),
    next_load: Instant,
}

pub fn run(
    settings: Settings,
    ready: oneshot::Sender<anyhow::Result<(Network, Vec<Found>)>>,
    inbox: mpsc::Receiver<Order>,
    outlet: Outlet,
) {
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => return drop(ready.send(Err(error).context("cannot start the netlink worker's runtime"))),
    };
    runtime.block_on(async {
        let mut thread = match Thread::start(&settings, inbox, outlet) {
            Ok(thread) => thread,
            Err(error) => return drop(ready.send(Err(error))),
        };
        _ = ready.send(Ok((thread.network.clone(), thread.mirror.ledger.found())));
        if let Err(error) = thread.work().await {
            _ = thread.outlet.send(Err(error)).await;
        }
    });
}

impl Thread {
    fn start(settings: &Settings, inbox: mpsc::Receiver<Order>, outlet: Outlet) -> anyhow::Result<Thread> {
        if !settings.dry_run {
            check_kernel()?;
        }
        let mirror = Mirror::open(settings)?;
        let network = mirror.ledger.host.network();
        check_interfaces(&settings.interfaces, &network)?;
        log_ports(&settings.interfaces, &Network::default(), &network);
        let now = Instant::now();
        Ok(Thread {
            news: mirror.doorbell()?,
            guard: start_guard(settings, &mirror.ledger),
            gateways: (!settings.dry_run)
                .then(|| Gateways::start(settings.gateway_mark, |address| mirror.ledger.wants(address)))
                .transpose()
                .context("cannot read the routes for pools' gateways")?,
            mirror,
            inbox,
            outlet,
            interfaces: settings.interfaces.clone(),
            network,
            resync: settings.resync,
            next_resync: settings.resync.and_then(|interval| now.checked_add(interval)),
            next_renewal: now,
            load: (0, 0),
            next_load: now,
        })
    }

    /// Returns when the handle is dropped.
    async fn work(&mut self) -> anyhow::Result<()> {
        loop {
            self.take_orders();
            self.commit_rules();
            self.make_changes()?;
            if self.next_resync.is_some_and(|due| due <= Instant::now()) {
                self.mirror.ledger.stale = Stale::EVERYTHING;
                self.next_resync = self.resync.and_then(|interval| Instant::now().checked_add(interval));
            }
            let current = self.mirror.refresh()?;
            self.report().await;
            self.commit_rules();
            if self.outlet.is_closed() {
                return Ok(());
            }
            self.sleep(self.next_due(current)).await?;
        }
    }

    fn take_orders(&mut self) {
        if self.mirror.ledger.queue.untried() < BATCH / 2 {
            for _ in 0..BATCH {
                let Ok(order) = self.inbox.try_recv() else { break };
                self.obey(order);
            }
        }
    }

    fn obey(&mut self, order: Order) {
        let ledger = &mut self.mirror.ledger;
        let binding = match order {
            Order::Bind(binding) => {
                ledger.bind(&binding);
                binding
            }
            Order::Adjust(binding) if ledger.adjust(&binding) => binding,
            Order::Adjust(_) => return,
            Order::Unbind(address) => return ledger.unbind(address),
            Order::Renew => return ledger.renew(Instant::now()),
        };
        self.gateways.iter_mut().for_each(|gateways| gateways.set(binding.address, binding.link, binding.replies));
        match (&mut self.guard, binding.open_ports) {
            (Some(guard), OpenPorts::Only(ports)) => guard.set(binding.address, Some(&ports)),
            (Some(guard), OpenPorts::All) => guard.set(binding.address, None),
            _ => {}
        }
    }

    fn commit_rules(&mut self) {
        self.guard.iter_mut().for_each(Guard::commit);
        if let Some(gateways) = &mut self.gateways {
            gateways.commit(&self.mirror.ledger.host, std::mem::take(&mut self.mirror.routes_were_read));
        }
    }

    fn make_changes(&mut self) -> anyhow::Result<()> {
        let start = Instant::now();
        while (start.elapsed() < SLICE || self.mirror.ledger.is_mid_move()) && self.mirror.step()? {}
        // Renewals join the back of the queue a few at a time: they neither delay real work nor starve.
        if self.mirror.ledger.is_renewing() && self.next_renewal <= start {
            let start = Instant::now();
            // On a starved CPU each pause costs far more than it says, and addresses would expire.
            let late = self.mirror.ledger.renewal_is_late(start);
            while self.mirror.ledger.queue_renewal() && self.mirror.step()? {
                if start.elapsed() >= SLICE || (!late && !self.inbox.is_empty()) {
                    break;
                }
            }
            while self.mirror.ledger.is_mid_move() && self.mirror.step()? {}
            self.next_renewal = if late { start } else { Instant::now() + RENEWAL_PAUSE };
        }
        Ok(())
    }

    async fn report(&mut self) {
        if self.mirror.ledger.host.take_changed() {
            if let Some(guard) = &mut self.guard {
                guard.exempt(self.mirror.ledger.host.addresses().collect());
                guard.commit();
            }
            let network = self.mirror.ledger.host.network();
            if network != self.network {
                log_ports(&self.interfaces, &self.network, &network);
                self.network = network.clone();
                self.tell(Notice::Network(network)).await;
            }
        }
        // A loss waits until the links have been read, which may explain it.
        while !self.mirror.ledger.stale.links
            && let Some(report) = self.mirror.ledger.reports.pop_front()
        {
            match report {
                Report::Notice(notice) => self.tell(notice).await,
                Report::Released(address) if self.mirror.ledger.wants(address) => {}
                Report::Released(address) => {
                    self.guard.iter_mut().for_each(|guard| guard.set(address, None));
                    self.gateways.iter_mut().for_each(|gateways| gateways.release(address));
                }
                Report::Warning(text) => warn!("{}", printable(&text)),
            }
        }
        self.mirror.ledger.reports.shrink_to(2 * BATCH);
        let load @ (queued, retries) = self.current_load();
        if load != self.load && self.next_load <= Instant::now() {
            (self.load, self.next_load) = (load, Instant::now() + LOAD_INTERVAL);
            self.tell(Notice::Load { queued, retries }).await;
        }
    }

    async fn tell(&self, notice: Notice) {
        _ = self.outlet.send(Ok(notice)).await;
    }

    fn current_load(&self) -> (usize, u64) {
        let queue = &self.mirror.ledger.queue;
        (queue.depth() + self.inbox.len(), queue.retries())
    }

    fn next_due(&self, current: bool) -> Option<Instant> {
        let (now, ledger) = (Instant::now(), &self.mirror.ledger);
        if self.mirror.is_blind() {
            return Some(now + DUMP_PAUSE);
        }
        let reasons = [
            (!current).then_some(now + DUMP_PAUSE),
            ledger.next_due(now),
            ledger.is_renewing().then_some(self.next_renewal),
            (self.current_load() != self.load).then_some(self.next_load),
            self.guard.as_ref().and_then(Guard::next_due),
            self.gateways.as_ref().and_then(Gateways::next_due),
            self.next_resync,
        ];
        reasons.into_iter().flatten().min()
    }

    async fn sleep(&mut self, due: Option<Instant>) -> anyhow::Result<()> {
        // A timer would round the wait up to a millisecond.
        if due.is_some_and(|due| due <= Instant::now()) {
            return Ok(());
        }
        let alarm = async {
            match due {
                Some(due) => tokio::time::sleep_until(due.into()).await,
                None => std::future::pending().await,
            }
        };
        let rules_changed = async {
            match &self.guard {
                Some(guard) => guard.disturbed().await,
                None => std::future::pending().await,
            }
        };
        let marking_changed = async {
            match self.gateways.as_ref().and_then(Gateways::doorbell) {
                Some(doorbell) => doorbell.rung().await,
                None => std::future::pending().await,
            }
        };
        let order = tokio::select! {
            order = self.inbox.recv() => order,
            news = self.news.rung() => news.map(|()| None)?,
            news = rules_changed => news.map(|()| None)?,
            news = marking_changed => news.map(|()| None)?,
            () = alarm => None,
        };
        order.into_iter().for_each(|order| self.obey(order));
        Ok(())
    }
}

fn start_guard(settings: &Settings, ledger: &Ledger) -> Option<Guard> {
    if settings.dry_run {
        return None;
    }
    if settings.port_guard {
        return Guard::start(|address| ledger.wants(address), ledger.host.addresses().collect());
    }
    guard::remove().unwrap_or_else(|error| warn!("the port guard is off, but may still filter: {error:#}"));
    None
}

/// Says once that an interface of `--iface` is a port, and what serves in its place.
fn log_ports(named: &[Name], before: &Network, after: &Network) {
    let master = |network: &Network, name: &Name| {
        let port = network.links.iter().find(|link| link.name == *name && link.master.is_some())?;
        Some(network.master_of(port).name.clone())
    };
    for name in named {
        match master(after, name).filter(|now| master(before, name).as_ref() != Some(now)) {
            Some(master) if master == OPEN_VSWITCH => warn!(
                "--iface names {name}, which is a port of Open vSwitch and cannot serve; name its bridge, such as br-ex"
            ),
            Some(master) => info!("--iface names {name}, which is a port of {master}; serving on {master}"),
            None => {}
        }
    }
}

fn check_interfaces(named: &[Name], network: &Network) -> anyhow::Result<()> {
    if !network.named_links_missing {
        return Ok(());
    }
    let missing = named.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(" or ");
    let mut found: Vec<_> = network.links.iter().take(NAMES_SHOWN).map(|link| link.name.to_string()).collect();
    if network.links.len() > NAMES_SHOWN {
        found.push(format!("and {} more", network.links.len() - NAMES_SHOWN));
    }
    bail!(
        "no interface {missing} on this node (found: {}); set --iface, or leave it out to follow the default route",
        printable(&found.join(", "))
    )
}
