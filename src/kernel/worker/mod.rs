//! The only writer to the kernel. It runs on a thread of its own, takes [`Order`]s and gives [`WorkerUpdate`]s.
//!
//! `reconciler` decides and is pure; `kernel` talks rtnetlink; `driver` keeps the first informed by the
//! second; `thread` is the loop around them.

mod decode;
mod driver;
mod facts;
mod gateways;
mod host;
mod mark;
mod pending;
mod reconciler;
mod removals;
mod requests;
mod routes;
#[cfg(test)]
pub mod tests;
mod thread;

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, anyhow, bail};
use ipnetwork::IpNetwork;
use tokio::sync::{mpsc, oneshot};

use self::{driver::Driver, pending::PendingOrders, requests::RouteSocket};
use crate::model::{
    Name,
    gateway::{MarkMask, Replies},
    network::{LinkIndex, Network},
    service::GuardPort,
};

const CHANNEL: usize = 256;

#[derive(Clone, Debug)]
pub struct WorkerSettings {
    /// The names given by `--iface`.
    pub interfaces: Vec<Name>,
    pub mask4: u8,
    pub mask6: u8,
    pub resync: Option<Duration>,
    pub lifetime: Duration,
    pub port_guard: bool,
    pub gateway_mark: MarkMask,
    pub dry_run: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub address: IpAddr,
    pub link: LinkIndex,
    pub expires: bool,
    pub open_ports: OpenPorts,
    pub replies: Replies,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OpenPorts {
    /// Not known yet: the guard stays as it is for this address.
    Unchanged,
    All,
    Only(Box<[GuardPort]>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    /// Puts the address there, moving it from another link or mask of ours. Unless a later order
    /// overtakes it, `Bound` or `Failed` answers, even if nothing had to change.
    Bind(Binding),
    /// Changes an address that is still bound or being bound. Never brings back one that was lost.
    Adjust(Binding),
    Unbind(IpAddr),
    /// Pushes the expiry that all expiring addresses share to one lifetime from now.
    Renew,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum WorkerUpdate {
    /// Sent on change, and before any `Lost` that the change caused.
    Network(Network),
    Bound(IpAddr),
    /// A first failure, or a new error. The worker retries until `Unbind`, and says `Bound` on success.
    Failed {
        address: IpAddr,
        error: String,
    },
    /// Deleted, expired, taken over, or gone with its link. The worker has forgotten it.
    Lost(IpAddr),
    /// Sent on change, at most once a second. `retries` counts from the start.
    Load {
        queued: usize,
        retries: u64,
    },
}

/// An address that carried our mark at the start. It is kept, and renewed, until an order says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub address: IpAddr,
    pub link: LinkIndex,
    pub expires: bool,
}

/// The agent's handle. Dropping it ends the thread, and leaves every address in place.
pub struct Worker {
    pending: PendingOrders,
    orders: mpsc::Sender<Order>,
    updates: mpsc::Receiver<anyhow::Result<WorkerUpdate>>,
}

impl Worker {
    pub async fn start(settings: WorkerSettings) -> anyhow::Result<(Worker, Network, Vec<Found>)> {
        let (orders, order_receiver) = mpsc::channel(CHANNEL);
        let (update_sender, updates) = mpsc::channel(CHANNEL);
        let (ready, started) = oneshot::channel();
        std::thread::Builder::new()
            .name("worker".into())
            .spawn(move || thread::run(settings, ready, order_receiver, update_sender))
            .context("cannot start the netlink worker's thread")?;
        let (network, found) = started.await.context("the netlink worker died while starting")??;
        Ok((Worker { pending: PendingOrders::default(), orders, updates }, network, found))
    }

    /// Never blocks and never drops: what the channel has no room for waits, merged by address.
    pub fn order(&mut self, order: Order) {
        self.pending.push(order);
        while !self.pending.is_empty()
            && let Ok(room) = self.orders.try_reserve()
            && let Some(order) = self.pending.pop()
        {
            room.send(order);
        }
    }

    /// Cancel-safe. Also passes on the orders that are waiting, so keep calling it.
    pub async fn next(&mut self) -> anyhow::Result<WorkerUpdate> {
        loop {
            tokio::select! {
                biased;
                Ok(room) = self.orders.reserve(), if !self.pending.is_empty() => {
                    if let Some(order) = self.pending.pop() {
                        room.send(order);
                    }
                }
                update = self.updates.recv() => {
                    return match update.ok_or_else(|| anyhow!("the netlink worker died"))?? {
                        WorkerUpdate::Load { queued, retries } => Ok(WorkerUpdate::Load { queued: queued + self.pending.len(), retries }),
                        update => Ok(update),
                    };
                }
            }
        }
    }
}

/// Removes every address that carries our mark, our nftables tables, and our routes and rules. Returns the addresses.
pub async fn cleanup(dry_run: bool) -> anyhow::Result<Vec<(IpNetwork, Name)>> {
    if !dry_run {
        check_kernel()?;
    }
    let mut driver = Driver::open(&WorkerSettings { dry_run, ..WorkerSettings::for_reading(&[]) })?;
    let marked = driver.reconciler.marked();
    let failures = driver.remove_all()?;
    if let Some(first) = failures.first() {
        bail!("{} of {} addresses are still there: {first}", failures.len(), marked.len());
    }
    if !dry_run {
        crate::kernel::guard::remove()?;
        gateways::remove().context("cannot remove the routes and rules for pools' gateways")?;
    }
    Ok(marked)
}

/// Reads the node's links and the addresses that carry our mark. Needs no privilege.
pub async fn inspect(interfaces: &[Name]) -> anyhow::Result<(Network, Vec<Found>)> {
    let driver = Driver::open(&WorkerSettings::for_reading(interfaces))?;
    Ok((driver.reconciler.host.network(), driver.reconciler.found()))
}

/// Fails, with the fix, if we may not change addresses or the kernel would drop our mark. Changes nothing.
pub fn check_kernel() -> anyhow::Result<()> {
    match RouteSocket::open().and_then(|mut kernel| kernel.knows_attribute(decode::IFA_RT_PRIORITY)) {
        Ok(true) => Ok(()),
        Ok(false) => bail!(
            "this kernel drops an address's metric, the mark by which extip tells its own addresses from the node's; \
             run it on Linux 4.18 or later"
        ),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => bail!(
            "no permission to change this node's addresses; run as root, or add NET_ADMIN to the container's \
             securityContext.capabilities"
        ),
        Err(error) => Err(error).context("cannot talk to the kernel over netlink"),
    }
}

impl WorkerSettings {
    fn for_reading(interfaces: &[Name]) -> WorkerSettings {
        WorkerSettings {
            interfaces: interfaces.to_vec(),
            mask4: 32,
            mask6: 128,
            resync: None,
            lifetime: Duration::ZERO,
            port_guard: false,
            gateway_mark: MarkMask::DEFAULT,
            dry_run: true,
        }
    }
}
