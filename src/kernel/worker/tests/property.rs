//! The ledger on the fake kernel.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use super::{
    model::{Entry, LINKS, World},
    node::{binding, ip, settings, slot},
};
use crate::kernel::worker::{Binding, Notice, Settings, facts::Slot, fights::FREE_ROUNDS};

const ADDRESSES: [&str; 5] = ["192.0.2.7", "192.0.2.8", "198.51.100.7", "2001:db8::7", "2001:db8::8"];
const SECOND: Duration = Duration::from_secs(1);

/// What the agent believes, from its orders and the notices alone.
#[derive(Default)]
struct Agent {
    wanted: BTreeMap<IpAddr, Binding>,
    unanswered: BTreeSet<IpAddr>,
}

impl Agent {
    fn read(&mut self, world: &mut World) {
        world.step();
        for notice in world.notices.drain(..) {
            match notice {
                Notice::Lost(address) => _ = (self.wanted.remove(&address), self.unanswered.remove(&address)),
                Notice::Bound(address) => _ = self.unanswered.remove(&address),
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

fn random_settings(random: &mut fastrand::Rng) -> Settings {
    let (mask4, mask6) = if random.bool() { (32, 128) } else { (24, 64) };
    settings(mask4, mask6)
}

fn disturb(world: &mut World, agent: &mut Agent, settings: &mut Settings) {
    let mut random = world.random.fork();
    let link = random.choice(LINKS).unwrap();
    let order = Binding { expires: random.bool(), ..binding(link, random.choice(ADDRESSES).unwrap()) };
    let address = order.address;
    let prefix = random.choice(if address.is_ipv4() { [24, 32] } else { [64, 128] }).unwrap();
    let anywhere = Slot { address, prefix, link };
    let existing = random.choice(&world.entries).map_or(anywhere, |entry| entry.slot);
    match random.u8(..20) {
        0..5 => {
            world.ledger.bind(&order);
            agent.wanted.insert(address, order);
            agent.unanswered.insert(address);
        }
        5..7 => {
            world.ledger.adjust(&order);
            agent.wanted.entry(address).and_modify(|wanted| *wanted = order);
        }
        7..9 => {
            world.ledger.unbind(address);
            agent.wanted.remove(&address);
            agent.unanswered.remove(&address);
        }
        9 => world.ledger.renew(world.now),
        10..12 => world.delete(existing),
        12 => world.put(Entry { slot: if random.bool() { existing } else { anywhere }, marked: false, until: None }),
        13 => world.put(Entry { slot: anywhere, marked: true, until: random.bool().then(|| world.now + SECOND * 9) }),
        14 => world.put(Entry { slot: slot(link, &format!("192.0.2.{link}/24")), marked: false, until: None }),
        15 => world.pass(Duration::from_millis(random.choice([50, 2_000, 150_000, 299_900]).unwrap())),
        16 => {
            world.overrun();
            agent.read(world);
        }
        17 => world.failure_rate = random.choice([0, 30, 100]).unwrap(),
        18 if random.u8(..4) == 0 => {
            *settings = random_settings(&mut random);
            world.restart(settings);
            *agent = Agent::default();
            for found in world.ledger.found() {
                let order =
                    Binding { address: found.address, link: found.link, expires: found.expires, ..order.clone() };
                world.ledger.adjust(&order);
                agent.wanted.insert(found.address, order);
            }
        }
        _ => {}
    }
    (0..random.u8(..4)).for_each(|_| agent.read(world));
}

#[test]
fn after_any_orders_drift_and_failures_the_kernel_holds_what_is_wanted() {
    for seed in (0..1_500).map(Seed) {
        let mut settings = random_settings(&mut fastrand::Rng::with_seed(seed.0));
        let (mut world, mut agent) = (World::new(&settings, seed.0), Agent::default());
        (0..80).for_each(|_| disturb(&mut world, &mut agent, &mut settings));

        world.failure_rate = 0;
        for entry in world.entries.clone() {
            if !entry.marked && agent.wanted.contains_key(&entry.slot.address) {
                world.delete(entry.slot);
            }
        }
        for _ in 0..3 {
            world.pass(SECOND * 31);
            world.ledger.renew(world.now);
            world.settle();
            agent.read(&mut world);
        }

        let marked = world.entries.iter().filter(|entry| entry.marked);
        let mut held: Vec<_> = marked.map(|entry| (entry.slot, entry.until.is_some())).collect();
        held.sort();
        let wanted = agent.wanted.values().map(|&Binding { address, link, expires, .. }| {
            (Slot { address, prefix: if address.is_ipv4() { settings.mask4 } else { settings.mask6 }, link }, expires)
        });
        assert_eq!(held, wanted.collect::<Vec<_>>());
        assert_eq!((agent.unanswered.len(), world.ledger.queue.depth()), (0, 0));
        assert!(world.entries.iter().filter_map(|entry| entry.until).all(|until| until > world.now + SECOND * 290));
    }
}

fn expiring(address: &str) -> Binding {
    Binding { expires: true, ..binding(LINKS[0], address) }
}

#[test]
fn a_renewal_after_a_stall_gives_up_an_address_that_is_about_to_expire() {
    let mut world = World::new(&settings(32, 128), 0);
    world.ledger.bind(&expiring("192.0.2.7"));
    world.settle();
    let expiry = world.entries[0].until.unwrap();
    world.pass(expiry - world.now - Duration::from_millis(10));
    world.ledger.renew(world.now);
    world.settle();
    assert_eq!(world.notices, [Notice::Bound(ip("192.0.2.7")), Notice::Lost(ip("192.0.2.7"))]);
    assert!(world.entries.is_empty());
}

#[test]
fn a_new_address_joins_the_shared_expiry_and_a_renewal_leaves_a_permanent_one_alone() {
    let mut world = World::new(&settings(32, 128), 0);
    world.ledger.renew(world.now);
    let expiry = world.now + SECOND * 300;
    world.pass(Duration::from_millis(42_500));
    world.ledger.bind(&expiring("192.0.2.7"));
    world.ledger.bind(&binding(LINKS[0], "192.0.2.8"));
    world.settle();
    assert!((expiry..expiry + SECOND).contains(&world.ours(ip("192.0.2.7"))[0].until.unwrap()));

    world.changes.clear();
    world.ledger.renew(world.now);
    world.settle();
    assert_eq!(Vec::from_iter(world.changes.iter().map(|change| change.slot().address)), [ip("192.0.2.7")]);
}

#[test]
fn a_failure_is_told_once_for_each_order_and_success_follows() {
    let mut world = World::new(&settings(32, 128), 0);
    world.failure_rate = 100;
    for _ in 0..2 {
        world.ledger.bind(&binding(LINKS[0], "192.0.2.7"));
        for _ in 0..600 {
            world.settle();
            world.pass(SECOND / 10);
        }
    }
    assert!((10..40).contains(&world.changes.len()), "{} attempts", world.changes.len());
    world.failure_rate = 0;
    world.pass(SECOND * 30);
    world.settle();
    let (address, error) = (ip("192.0.2.7"), "cannot add 192.0.2.7/32 to eth2: no memory".to_owned());
    let failed = Notice::Failed { address, error };
    assert_eq!(world.notices, [failed.clone(), failed, Notice::Bound(address)]);
}

#[test]
fn an_endless_fight_backs_off_is_reported_once_and_is_forgotten_in_peace() {
    let mut world = World::new(&settings(32, 128), 0);
    let round = |world: &mut World| {
        world.delete(slot(LINKS[0], "192.0.2.7/32"));
        world.settle();
        world.ledger.bind(&binding(LINKS[0], "192.0.2.7"));
        let asked = world.now;
        while !world.step() {
            world.pass(SECOND / 10);
        }
        (world.now - asked).as_millis() / 100
    };
    let waits: Vec<_> = (0..300).map(|_| round(&mut world)).collect();
    assert!(waits[..=usize::from(FREE_ROUNDS)].iter().all(|tenths| *tenths == 0), "{waits:?}");
    assert!(waits.is_sorted() && waits[299] == 100, "{waits:?}");
    assert_eq!(world.warnings.len(), 1);
    world.pass(SECOND * 6);
    assert_eq!(round(&mut world), 0);
}
