//! Seeded runs of three agents under faults. `SIMULATION_SEEDS` replays one, or runs more.

pub mod server;
pub mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    kubernetes::store::Kind,
    model::service::{Service, ServiceKey, ServiceKind},
    support::seeds,
};
use world::{Sabotage, World};

const SMALL_POOL: usize = 24;
const STORM_TICKS: usize = 2_500;
const CALM_TICKS: usize = 4_000;

#[test]
fn no_address_is_given_twice_or_changes_by_itself_and_every_service_is_served() {
    for seed in seeds::chosen_or(0..16) {
        if let Err(violation) = run(seed, None) {
            panic!("{violation}; replay with SIMULATION_SEEDS={seed}");
        }
    }
}

#[test]
fn each_part_of_the_fence_is_needed() {
    use Sabotage::*;
    for sabotage in [LedgerNotInherited, NoFreshList, UnconditionalStatus, UnconditionalLease] {
        let caught =
            (0..40).any(|seed| run(seed, Some(sabotage)).is_err_and(|violation| violation.contains("given to")));
        assert!(caught, "no duplicate showed with {sabotage:?}");
    }
}

pub fn pool(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

pub fn balancer(name: &str, port: u16, annotations: Value) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": name, "annotations": annotations},
        "spec": {"type": "LoadBalancer", "ports": [{"port": port}]},
    })
}

fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<(), String> {
    let mut world = World::new(seed, 3);
    (world.stormy, world.sabotage) = (true, sabotage);
    // A small pool has Services racing for each freed address; a large one takes 200 creations at once.
    let size = if seed % 8 == 7 { 200 } else { SMALL_POOL };
    world.publish(Kind::AddressPools, whole_pool(size), true);
    let mut judge = Judge::default();
    let burst = world.random.usize(STORM_TICKS / 2..STORM_TICKS);
    for tick in 0..STORM_TICKS + if sabotage.is_some() { 0 } else { CALM_TICKS } {
        if tick == burst && size > SMALL_POOL {
            (0..200).for_each(|number| create(&mut world, &format!("burst-{number}")));
        }
        if tick < STORM_TICKS {
            act_as_users(&mut world, size);
            break_something(&mut world);
        } else if tick == STORM_TICKS {
            world.stormy = false;
            world.publish(Kind::AddressPools, whole_pool(size), true);
        }
        world.tick();
        judge.follow(&world)?;
    }
    judge.conclude(&world, size)
}

fn whole_pool(size: usize) -> Value {
    pool("lan", json!({"addresses": [format!("203.0.113.1-203.0.113.{size}")]}))
}

fn create(world: &mut World, name: &str) {
    let annotations = match world.random.u32(..10) {
        0..3 => json!({"extip.io/addresses": format!("203.0.113.{}", world.random.usize(1..=SMALL_POOL))}),
        3 => json!({"extip.io/sharing-key": format!("key-{}", world.random.u32(..3))}),
        _ => json!({}),
    };
    world.server.put(balancer(name, world.random.u16(80..84), annotations));
}

fn act_as_users(world: &mut World, size: usize) {
    let key = ServiceKey::new("shop", &format!("web-{}", world.random.u32(..40)));
    let exists = world.server.services.contains_key(&key);
    match world.random.u32(..30) {
        0..6 if !exists => create(world, key.name()),
        0..2 => world.server.delete(&key),
        2..5 => world.server.edit(&key, |_| ()),
        5 => world.server.edit(&key, |json| {
            json["spec"]["type"] = if json["spec"]["type"] == "NodePort" { "LoadBalancer" } else { "NodePort" }.into();
        }),
        6 if world.random.u32(..8) == 0 => {
            let name = ["lan", "lan", "overlapping"][world.random.usize(..3)];
            let first = world.random.usize(1..size);
            let json = pool(name, json!({"addresses": [format!("203.0.113.{first}-203.0.113.{size}")]}));
            let exists = world.random.u32(..4) > 0;
            world.publish(Kind::AddressPools, json, exists);
        }
        _ => {}
    }
}

fn break_something(world: &mut World) {
    let leader = world.agents.iter().position(|agent| agent.election.leads());
    let victim = leader.filter(|_| world.random.bool()).unwrap_or_else(|| world.random.usize(..3));
    let until = world.now + Duration::from_millis(world.random.u64(..12_000) >> world.random.u32(..4));
    match world.random.u32(..700) {
        0 | 1 => world.agents[victim] = world.start(victim),
        2 => world.agents[victim] = world.start((victim + 1) % 3),
        3 => world.agents[victim].frozen_until = until,
        4..7 => world.agents[victim].services_stalled_until = until,
        7..10 => world.agents[victim].lease_stalled_until = until,
        10..13 => world.server.depose(),
        // Two leaders: the old one does not hear of it, and the new one's view of the Services may lag.
        13..20 => {
            world.agents[leader.unwrap_or(victim)].lease_stalled_until = until;
            world.agents[victim].services_stalled_until = until;
            world.server.depose();
        }
        _ => {}
    }
}

/// Reads every version that the server ever had. It shares no rule with the allocator.
#[derive(Default)]
struct Judge {
    read: usize,
    served: BTreeMap<ServiceKey, (Arc<Service>, IpAddr)>,
}

impl Judge {
    fn follow(&mut self, world: &World) -> Result<(), String> {
        for (key, service) in &world.server.history[self.read..] {
            let before = self.served.remove(key);
            let Some(service) = service.as_ref().filter(|it| it.kind == ServiceKind::LoadBalancer) else { continue };
            let address = service.balancer.as_ref().and_then(|balancer| balancer.addresses().next());
            if let Some((other, its)) =
                self.served.values().find(|(it, its)| Some(*its) == address && !share(service, it))
            {
                return Err(format!("{its} was given to {} and to {key}", other.key));
            }
            if let Some((_, had)) = before.filter(|(_, had)| Some(*had) != address && world.sabotage.is_none()) {
                return Err(format!("{key} went from {had} to {address:?}"));
            }
            self.served.extend(address.map(|address| (key.clone(), (service.clone(), address))));
        }
        self.read = world.server.history.len();
        Ok(())
    }

    fn conclude(&self, world: &World, size: usize) -> Result<(), String> {
        let taken: BTreeSet<_> = self.served.values().map(|(_, address)| *address).collect();
        for (key, (json, service)) in &world.server.services {
            let Some(balancer) = &service.balancer else { continue };
            let right = match (self.served.get(key), balancer.requested()) {
                _ if service.kind != ServiceKind::LoadBalancer => false,
                (Some((_, address)), asked) => balancer.intact && asked.iter().all(|asked| asked == address),
                (None, []) => balancer.waiting().is_some() && taken.len() == size,
                (None, [asked, ..]) => balancer.waiting().is_some() && taken.contains(asked),
            };
            if !right {
                return Err(format!("with {} addresses taken, {key} is left as {json}", taken.len()));
            }
        }
        let leaders = world.agents.iter().filter(|agent| agent.election.leads()).count();
        let ledger = world.server.lease.as_ref().map(|lease| &*lease.ledger);
        if (leaders, ledger) == (1, Some("")) { Ok(()) } else { Err(format!("{leaders} leaders, ledger {ledger:?}")) }
    }
}

fn share(one: &Service, other: &Service) -> bool {
    let key = |service: &Service| Some(service.balancer.as_ref()?.sharing()?.key.clone());
    key(one).is_some() && key(one) == key(other) && one.ports[0].port != other.ports[0].port
}
