//! The reconciler on the fake kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use super::{
    model::{FakeAddress, FakeKernel, LINKS},
    node::{binding, ip, key, settings},
};
use crate::kernel::worker::{Binding, WorkerSettings, WorkerUpdate, facts::AddressKey, removals::FREE_REMOVALS};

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

/// Names the seed of a run that panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}", self.0);
        }
    }
}

fn random_settings(random: &mut fastrand::Rng) -> WorkerSettings {
    let (mask4, mask6) = if random.bool() { (32, 128) } else { (24, 64) };
    settings(mask4, mask6)
}

fn disturb(fake: &mut FakeKernel, agent: &mut AgentView, settings: &mut WorkerSettings) {
    let mut random = fake.random.fork();
    let link = random.choice(LINKS).unwrap();
    let order = Binding { expires: random.bool(), ..binding(link, random.choice(ADDRESSES).unwrap()) };
    let address = order.address;
    let prefix = random.choice(if address.is_ipv4() { [24, 32] } else { [64, 128] }).unwrap();
    let anywhere = AddressKey { address, prefix, link };
    let existing = random.choice(&fake.entries).map_or(anywhere, |entry| entry.key);
    match random.u8(..20) {
        0..5 => {
            fake.reconciler.bind(&order);
            agent.wanted.insert(address, order);
            agent.unanswered.insert(address);
        }
        5..7 => {
            fake.reconciler.adjust(&order);
            agent.wanted.entry(address).and_modify(|wanted| *wanted = order);
        }
        7..9 => {
            fake.reconciler.unbind(address);
            agent.wanted.remove(&address);
            agent.unanswered.remove(&address);
        }
        9 => fake.reconciler.renew(fake.now),
        10..12 => fake.delete(existing),
        12 => {
            fake.put(FakeAddress { key: if random.bool() { existing } else { anywhere }, marked: false, until: None })
        }
        13 => {
            fake.put(FakeAddress { key: anywhere, marked: true, until: random.bool().then(|| fake.now + SECOND * 9) })
        }
        14 => fake.put(FakeAddress { key: key(link, &format!("192.0.2.{link}/24")), marked: false, until: None }),
        15 => fake.pass(Duration::from_millis(random.choice([50, 2_000, 150_000, 299_900]).unwrap())),
        16 => {
            fake.overrun();
            agent.read(fake);
        }
        17 => fake.failure_rate = random.choice([0, 30, 100]).unwrap(),
        18 if random.u8(..4) == 0 => {
            *settings = random_settings(&mut random);
            fake.restart(settings);
            *agent = AgentView::default();
            for found in fake.reconciler.found() {
                let order =
                    Binding { address: found.address, link: found.link, expires: found.expires, ..order.clone() };
                fake.reconciler.adjust(&order);
                agent.wanted.insert(found.address, order);
            }
        }
        _ => {}
    }
    (0..random.u8(..4)).for_each(|_| agent.read(fake));
}

#[test]
fn after_any_orders_drift_and_failures_the_kernel_holds_what_is_wanted() {
    for seed in (0..1_500).map(Seed) {
        let mut settings = random_settings(&mut fastrand::Rng::with_seed(seed.0));
        let (mut fake, mut agent) = (FakeKernel::new(&settings, seed.0), AgentView::default());
        (0..80).for_each(|_| disturb(&mut fake, &mut agent, &mut settings));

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
            (
                AddressKey { address, prefix: if address.is_ipv4() { settings.mask4 } else { settings.mask6 }, link },
                expires,
            )
        });
        assert_eq!(held, wanted.collect::<Vec<_>>());
        assert_eq!((agent.unanswered.len(), fake.reconciler.queue.depth()), (0, 0));
        assert!(fake.entries.iter().filter_map(|entry| entry.until).all(|until| until > fake.now + SECOND * 290));
    }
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
