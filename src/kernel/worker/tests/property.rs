//! The reconciler on the fake kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};

use super::{
    model::{FakeAddress, FakeKernel, LINKS},
    node::{binding, ip, key, settings},
};
use crate::{
    kernel::worker::{Binding, WorkerSettings, WorkerUpdate, facts::AddressKey, removals::FREE_REMOVALS},
    support::generated,
};

const ADDRESSES: [&str; 5] = ["192.0.2.7", "192.0.2.8", "198.51.100.7", "2001:db8::7", "2001:db8::8"];
const SECOND: Duration = Duration::from_secs(1);

/// What the agent believes, from its orders and the updates alone.
#[derive(Default)]
struct AgentView {
    wanted: BTreeMap<IpAddr, Binding>,
    unanswered: BTreeSet<IpAddr>,
}

impl AgentView {
    fn read(&mut self, fake: &mut FakeKernel) {
        fake.step();
        for update in fake.updates.drain(..) {
            match update {
                WorkerUpdate::Lost(address) => _ = (self.wanted.remove(&address), self.unanswered.remove(&address)),
                WorkerUpdate::Bound(address) => _ = self.unanswered.remove(&address),
                _ => {}
            }
        }
    }
}

#[derive(Clone, Debug)]
enum WorkerOperation {
    Bind(Binding),
    Adjust(Binding),
    Unbind(IpAddr),
    Renew,
    /// Another program deletes one of the kernel's addresses.
    Delete(Index),
    /// Another program replaces one of the kernel's addresses, which wipes the mark.
    Replace(Index),
    AddForeign(AddressKey),
    AddMarked {
        key: AddressKey,
        expires: bool,
    },
    PassMilliseconds(u64),
    Overrun,
    FailPercent(u8),
    Restart {
        host_masks: bool,
    },
    Idle,
}

fn operation() -> impl Strategy<Value = WorkerOperation> {
    use WorkerOperation::*;
    let (link, address) = (|| select(&LINKS[..]), || select(&ADDRESSES[..]));
    let order = || {
        (link(), address(), any::<bool>())
            .prop_map(|(link, address, expires)| Binding { expires, ..binding(link, address) })
    };
    let anywhere = || {
        (link(), address().prop_map(ip), any::<bool>()).prop_map(|(link, address, host_mask)| {
            let WorkerSettings { mask4, mask6, .. } = masks(host_mask);
            AddressKey { address, prefix: if address.is_ipv4() { mask4 } else { mask6 }, link }
        })
    };
    prop_oneof![
        20 => order().prop_map(Bind),
        8 => order().prop_map(Adjust),
        8 => address().prop_map(ip).prop_map(Unbind),
        4 => Just(Renew),
        8 => any::<Index>().prop_map(Delete),
        2 => any::<Index>().prop_map(Replace),
        2 => anywhere().prop_map(AddForeign),
        4 => link().prop_map(|link| AddForeign(key(link, &format!("192.0.2.{link}/24")))),
        4 => (anywhere(), any::<bool>()).prop_map(|(key, expires)| AddMarked { key, expires }),
        4 => select(&[50, 2_000, 150_000, 299_900][..]).prop_map(PassMilliseconds),
        4 => Just(Overrun),
        4 => select(&[0, 30, 100][..]).prop_map(FailPercent),
        1 => any::<bool>().prop_map(|host_masks| Restart { host_masks }),
        7 => Just(Idle),
    ]
}

fn masks(host_masks: bool) -> WorkerSettings {
    if host_masks { settings(32, 128) } else { settings(24, 64) }
}

fn perform(operation: WorkerOperation, fake: &mut FakeKernel, agent: &mut AgentView, settings: &mut WorkerSettings) {
    use WorkerOperation::*;
    match operation {
        Bind(order) => {
            fake.reconciler.bind(&order);
            agent.unanswered.insert(order.address);
            agent.wanted.insert(order.address, order);
        }
        Adjust(order) => {
            fake.reconciler.adjust(&order);
            agent.wanted.entry(order.address).and_modify(|wanted| *wanted = order);
        }
        Unbind(address) => {
            fake.reconciler.unbind(address);
            agent.wanted.remove(&address);
            agent.unanswered.remove(&address);
        }
        Renew => fake.reconciler.renew(fake.now),
        Delete(_) | Replace(_) if fake.entries.is_empty() => {}
        Delete(index) => fake.delete(index.get(&fake.entries).key),
        Replace(index) => fake.put(FakeAddress { key: index.get(&fake.entries).key, marked: false, until: None }),
        AddForeign(key) => fake.put(FakeAddress { key, marked: false, until: None }),
        AddMarked { key, expires } => {
            fake.put(FakeAddress { key, marked: true, until: expires.then(|| fake.now + SECOND * 9) })
        }
        PassMilliseconds(time) => fake.pass(Duration::from_millis(time)),
        Overrun => {
            fake.overrun();
            agent.read(fake);
        }
        FailPercent(rate) => fake.failure_rate = rate,
        Restart { host_masks } => {
            *settings = masks(host_masks);
            fake.restart(settings);
            *agent = AgentView::default();
            for found in fake.reconciler.found() {
                let order = Binding { expires: found.expires, ..binding(found.link, &found.address.to_string()) };
                fake.reconciler.adjust(&order);
                agent.wanted.insert(found.address, order);
            }
        }
        Idle => {}
    }
}

proptest! {
    #![proptest_config(generated::cases(1_500))]

    #[test]
    fn after_any_orders_drift_and_failures_the_kernel_holds_what_is_wanted(
        host_masks: bool,
        seed: u64,
        operations in vec((operation(), 0..4_u8), 0..160),
    ) {
        check_convergence(masks(host_masks), seed, operations);
    }
}

/// Each operation comes with the number of steps that the worker takes after it.
fn check_convergence(mut settings: WorkerSettings, seed: u64, operations: Vec<(WorkerOperation, u8)>) {
    let (mut fake, mut agent) = (FakeKernel::new(&settings, seed), AgentView::default());
    for (operation, steps) in operations {
        perform(operation, &mut fake, &mut agent, &mut settings);
        (0..steps).for_each(|_| agent.read(&mut fake));
    }

    fake.failure_rate = 0;
    for entry in fake.entries.clone() {
        if !entry.marked && agent.wanted.contains_key(&entry.key.address) {
            fake.delete(entry.key);
        }
    }
    for _ in 0..3 {
        fake.pass(SECOND * 31);
        fake.reconciler.renew(fake.now);
        fake.settle();
        agent.read(&mut fake);
    }

    let marked = fake.entries.iter().filter(|entry| entry.marked);
    let mut held: Vec<_> = marked.map(|entry| (entry.key, entry.until.is_some())).collect();
    held.sort();
    let wanted = agent.wanted.values().map(|&Binding { address, link, expires, .. }| {
        (AddressKey { address, prefix: if address.is_ipv4() { settings.mask4 } else { settings.mask6 }, link }, expires)
    });
    assert_eq!(held, wanted.collect::<Vec<_>>());
    assert_eq!((agent.unanswered.len(), fake.reconciler.queue.depth()), (0, 0));
    assert!(fake.entries.iter().filter_map(|entry| entry.until).all(|until| until > fake.now + SECOND * 290));
}

fn expiring(address: &str) -> Binding {
    Binding { expires: true, ..binding(LINKS[0], address) }
}

#[test]
fn a_renewal_after_a_stall_gives_up_an_address_that_is_about_to_expire() {
    let mut fake = FakeKernel::new(&settings(32, 128), 0);
    fake.reconciler.bind(&expiring("192.0.2.7"));
    fake.settle();
    let expiry = fake.entries[0].until.unwrap();
    fake.pass(expiry - fake.now - Duration::from_millis(10));
    fake.reconciler.renew(fake.now);
    fake.settle();
    assert_eq!(fake.updates, [WorkerUpdate::Bound(ip("192.0.2.7")), WorkerUpdate::Lost(ip("192.0.2.7"))]);
    assert!(fake.entries.is_empty());
}

#[test]
fn a_new_address_joins_the_shared_expiry_and_a_renewal_leaves_a_permanent_one_alone() {
    let mut fake = FakeKernel::new(&settings(32, 128), 0);
    fake.reconciler.renew(fake.now);
    let expiry = fake.now + SECOND * 300;
    fake.pass(Duration::from_millis(42_500));
    fake.reconciler.bind(&expiring("192.0.2.7"));
    fake.reconciler.bind(&binding(LINKS[0], "192.0.2.8"));
    fake.settle();
    assert!((expiry..expiry + SECOND).contains(&fake.ours(ip("192.0.2.7"))[0].until.unwrap()));

    fake.changes.clear();
    fake.reconciler.renew(fake.now);
    fake.settle();
    assert_eq!(Vec::from_iter(fake.changes.iter().map(|change| change.key().address)), [ip("192.0.2.7")]);
}

#[test]
fn a_failure_is_told_once_for_each_order_and_success_follows() {
    let mut fake = FakeKernel::new(&settings(32, 128), 0);
    fake.failure_rate = 100;
    for _ in 0..2 {
        fake.reconciler.bind(&binding(LINKS[0], "192.0.2.7"));
        for _ in 0..600 {
            fake.settle();
            fake.pass(SECOND / 10);
        }
    }
    assert!((10..40).contains(&fake.changes.len()), "{} attempts", fake.changes.len());
    fake.failure_rate = 0;
    fake.pass(SECOND * 30);
    fake.settle();
    let (address, error) = (ip("192.0.2.7"), "cannot add 192.0.2.7/32 to eth2: no memory".to_owned());
    let failed = WorkerUpdate::Failed { address, error };
    assert_eq!(fake.updates, [failed.clone(), failed, WorkerUpdate::Bound(address)]);
}

#[test]
fn repeated_removals_back_off_with_one_warning_and_are_forgotten_once_they_stop() {
    let mut fake = FakeKernel::new(&settings(32, 128), 0);
    let round = |fake: &mut FakeKernel| {
        fake.delete(key(LINKS[0], "192.0.2.7/32"));
        fake.settle();
        fake.reconciler.bind(&binding(LINKS[0], "192.0.2.7"));
        let asked = fake.now;
        while !fake.step() {
            fake.pass(SECOND / 10);
        }
        (fake.now - asked).as_millis() / 100
    };
    let waits: Vec<_> = (0..300).map(|_| round(&mut fake)).collect();
    assert!(waits[..=usize::from(FREE_REMOVALS)].iter().all(|tenths| *tenths == 0), "{waits:?}");
    assert!(waits.is_sorted() && waits[299] == 100, "{waits:?}");
    assert_eq!(fake.warnings.len(), 1);
    fake.pass(SECOND * 6);
    assert_eq!(round(&mut fake), 0);
}
