//! The only writer to the kernel. It runs on a thread of its own, takes [`Order`]s and gives [`Notice`]s.
//!
//! `ledger` decides and is pure; `kernel` talks rtnetlink; `mirror` keeps the first informed by the
//! second; `thread` is the loop around them.

mod decode;
mod facts;
mod fights;
mod gateways;
mod host;
mod kernel;
mod ledger;
mod mark;
mod mirror;
mod outbox;
mod routes;
#[cfg(test)]
pub mod tests;
mod thread;

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, anyhow, bail};
use ipnetwork::IpNetwork;
use tokio::sync::{mpsc, oneshot};

use self::{kernel::Kernel, mirror::Mirror, outbox::Outbox};
use crate::model::{
    Name,
    gateway::{MarkMask, Replies},
    network::{LinkIndex, Network},
    service::GuardPort,
};

const CHANNEL: usize = 256;

#[derive(Clone, Debug)]
pub struct Settings {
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
pub enum Notice {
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
    outbox: Outbox,
    orders: mpsc::Sender<Order>,
    notices: mpsc::Receiver<anyhow::Result<Notice>>,
}

impl Worker {
    pub async fn start(settings: Settings) -> anyhow::Result<(Worker, Network, Vec<Found>)> {
        let (orders, inbox) = mpsc::channel(CHANNEL);
        let (outlet, notices) = mpsc::channel(CHANNEL);
        let (ready, started) = oneshot::channel();
        std::thread::Builder::new()
            .name("worker".into())
            .spawn(move || thread::run(settings, ready, inbox, outlet))
            .context("cannot start the netlink worker's thread")?;
        let (network, found) = started.await.context("the netlink worker died while starting")??;
        Ok((Worker { outbox: Outbox::default(), orders, notices }, network, found))
    }

    /// Never blocks and never drops: what the channel has no room for waits, merged by address.
    pub fn order(&mut self, order: Order) {
        self.outbox.push(order);
        while !self.outbox.is_empty()
            && let Ok(room) = self.orders.try_reserve()
            && let Some(order) = self.outbox.pop()
        {
            room.send(order);
        }
    }

    /// Cancel-safe. Also passes on the orders that are waiting, so keep calling it.
    pub async fn next(&mut self) -> anyhow::Result<Notice> {
        loop {
            tokio::select! {
                biased;
                Ok(room) = self.orders.reserve(), if !self.outbox.is_empty() => {
                    if let Some(order) = self.outbox.pop() {
                        room.send(order);
                    }
                }
                notice = self.notices.recv() => {
                    return match notice.ok_or_else(|| anyhow!("the netlink worker died"))?? {
                        Notice::Load { queued, retries } => Ok(Notice::Load { queued: queued + self.outbox.len(), retries }),
                        notice => Ok(notice),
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
    let mut mirror = Mirror::open(&Settings { dry_run, ..Settings::for_reading(&[]) })?;
    let marked = mirror.ledger.marked();
    let failures = mirror.remove_all()?;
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
    let mirror = Mirror::open(&Settings::for_reading(interfaces))?;
    Ok((mirror.ledger.host.network(), mirror.ledger.found()))
}

/// Fails, with the fix, if we may not change addresses or the kernel would drop our mark. Changes nothing.
pub fn check_kernel() -> anyhow::Result<()> {
    match Kernel::open().and_then(|mut kernel| kernel.knows_attribute(decode::IFA_RT_PRIORITY)) {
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

impl Settings {
    fn for_reading(interfaces: &[Name]) -> Settings {
        Settings {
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
