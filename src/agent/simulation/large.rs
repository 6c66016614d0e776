//! Clusters in which most nodes neither watch each other's heartbeats nor often send each other echoes.

use std::{collections::BTreeSet, env, ops::Range, time::Duration};

use super::{
    CALM_BOUND,
    api::{HEARTBEAT, Spec, Write},
    faults::{self, Fault},
    kernel::LIFETIME,
    machine::{Machine, RunningAgent},
    plan::LAN,
    situations::{LEASE_DURATION, assert_all_served_without, run},
    world::World,
};
use crate::support::{
    hash::{hash_text, mix},
    seeds,
};

/// A seed takes far longer here than with three nodes, so a long run uses only its first few.
fn some_seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    seeds::chosen_or(usual).take(25)
}

/// The leader has written its first summary.
fn at_rest(seed: u64, nodes: usize, services: u32) -> World {
    let mut world = World::new(seed, nodes, None);
    run(&mut world, 1.0);
    faults::add_services(&mut world, services, &[LAN]);
    let rest = HEARTBEAT.mul_f64(2.0 + world.random.f64());
    world.run_for(rest);
    world
}

fn agents(world: &World) -> impl Iterator<Item = (usize, &RunningAgent)> {
    world.machines.iter().enumerate().filter_map(|(node, machine)| Some((node, machine.agent.as_ref()?)))
}

fn watching_heartbeats(world: &World) -> Vec<usize> {
    agents(world).filter(|(_, agent)| agent.watch.has_heartbeats).map(|(node, _)| node).collect()
}

/// The agents that take `node`'s agent for gone.
fn giving_up_on(world: &World, node: usize) -> usize {
    agents(world).filter(|(_, agent)| !agent.pipeline.placement.view().agent_runs(&world.machines[node].name)).count()
}

fn busiest(world: &World) -> usize {
    (0..world.machines.len()).max_by_key(|node| world.machines[*node].kernel.addresses.len()).unwrap()
}

/// `count` nodes in the order of the ring, from `first` on.
fn ring_from(world: &World, first: usize, count: usize) -> Vec<usize> {
    let hash = |node: usize| mix(hash_text(&world.machines[node].name));
    let mut ring = Vec::from_iter(0..world.machines.len());
    ring.sort_by_key(|node| hash(*node).wrapping_sub(hash(first)));
    ring[..count].to_vec()
}

/// Crashes the nodes, and returns how long it takes until the router sends them nothing.
fn gap_after_crash(world: &mut World, victims: &[usize]) -> Duration {
    let crashed = world.now;
    victims.iter().for_each(|victim| Fault::Crash(*victim).inflict(world));
    while world.router_cache.values().any(|holder| victims.contains(holder)) && world.now - crashed < CALM_BOUND {
        world.run_for(Duration::from_millis(1));
    }
    world.now - crashed
}

#[test]
fn a_large_cluster_fails_over_as_fast_and_each_node_sends_and_is_sent_as_little() {
    let large = env::var("SIMULATION_NODES").map_or(200, |nodes| nodes.parse().unwrap());
    for nodes in [3, 30, large] {
        let mut world = at_rest(1, nodes, if env::var_os("SIMULATION_NODES").is_some() { 100 } else { 30 });
        let events = |world: &World| agents(world).map(|(_, agent)| agent.watch.events).sum::<u64>();
        for machine in &mut world.machines {
            (machine.echoes_sent, machine.others_sent, machine.echoed_by) = (0, 0, BTreeSet::new());
        }
        let events_before = events(&world);
        world.run_for(HEARTBEAT);
        let events_each = (events(&world) - events_before) as f64 / nodes as f64;
        let most = |count: fn(&Machine) -> u64| world.machines.iter().map(count).max().unwrap();
        let (echoes, others) = (most(|it| it.echoes_sent) / HEARTBEAT.as_secs(), most(|it| it.others_sent));
        let neighbours = most(|machine| machine.echoed_by.len() as u64);

        let victim = busiest(&world);
        let gap = gap_after_crash(&mut world, &[victim]);
        println!(
            "{nodes} nodes: gap {gap:?}; in a round, {events_each} watch events for each node; the busiest node sends \
             {echoes} echoes a second and {others} ARP frames, and is sent echoes by {neighbours} peers"
        );
        assert!(gap <= Duration::from_millis(300) && echoes <= 42 && others == 0);
        assert!(events_each <= 2.1 && neighbours <= 10);
    }
}

#[test]
fn addresses_are_served_when_their_holder_vanishes_with_all_its_standbys_in_an_api_outage() {
    for seed in some_seeds(1..5) {
        let mut world = at_rest(seed, 40, 30);
        Fault::ApiOutage.inflict(&mut world);
        let victims = ring_from(&world, busiest(&world), 4 + seed as usize % 4);
        let gap = gap_after_crash(&mut world, &victims);
        assert!(gap < Duration::from_secs(3), "seed {seed}: {gap:?}");
    }
}

#[test]
fn failover_is_as_fast_when_a_standby_has_just_vanished() {
    for seed in some_seeds(1..4) {
        let mut world = at_rest(seed, 40, 200);
        let ring = ring_from(&world, busiest(&world), 4);
        gap_after_crash(&mut world, &[ring[1 + seed as usize % 3]]);
        run(&mut world, 2.0);
        let gap = gap_after_crash(&mut world, &[ring[0]]);
        assert!(gap <= Duration::from_millis(300), "seed {seed}: {gap:?}");
    }
}

#[test]
fn every_agent_learns_of_a_dead_agent_and_of_its_return_also_if_it_led() {
    for (seed, node) in some_seeds(1..5).flat_map(|seed| [(seed, 0), (seed, 5)]) {
        let mut world = at_rest(seed, 10, 40);
        assert_eq!(watching_heartbeats(&world), [0]);

        Fault::KillAll(node).inflict(&mut world);
        world.run_for(LEASE_DURATION + Duration::from_secs(5));
        assert_all_served_without(&world, node);
        world.run_for(HEARTBEAT * 4);
        assert_eq!(giving_up_on(&world, node), 9, "seed {seed}");
        assert_eq!(watching_heartbeats(&world), [world.leader.0.unwrap()]);

        Fault::Restart(node).inflict(&mut world);
        run(&mut world, 0.2);
        assert_eq!(giving_up_on(&world, node), 0, "seed {seed}");
    }
}

#[test]
fn a_change_of_leader_neither_revives_a_dead_agent_nor_accuses_a_live_one() {
    for seed in some_seeds(1..5) {
        let mut world = at_rest(seed, 6, 10);
        Fault::Kill(5).inflict(&mut world);
        world.run_for(HEARTBEAT * 6);
        Fault::ApiCut(0).inflict(&mut world);
        for _ in 0..100 {
            run(&mut world, 0.25);
            assert_eq!([1, 2, 3, 4, 5].map(|node| giving_up_on(&world, node)), [0, 0, 0, 0, 5], "seed {seed}");
        }
    }
}

#[test]
fn a_renewal_from_before_an_api_outage_does_not_revive_an_agent_after_it() {
    for seed in some_seeds(1..9) {
        let mut world = at_rest(seed, 4, 20);
        Fault::Kill(3).inflict(&mut world);
        // An event that the outage holds up cannot be told from a new one without comparing clocks.
        while agents(&world).any(|(_, agent)| agent.watch_due.is_some()) {
            run(&mut world, 0.001);
        }
        Fault::ApiOutage.inflict(&mut world);
        world.run_for(LIFETIME + Duration::from_secs(3));
        let before = giving_up_on(&world, 3);
        assert!(before > 0, "seed {seed}");
        world.api.is_down = false;
        for _ in 0..40 {
            run(&mut world, 0.25);
            assert!(giving_up_on(&world, 3) >= before, "seed {seed}");
        }
    }
}

#[test]
fn a_handover_does_not_wait_for_a_dead_successor() {
    for seed in some_seeds(1..4) {
        let mut world = at_rest(seed, 40, 1);
        let (holder, address) = (busiest(&world), *world.api.services.keys().next().unwrap());
        let ring = ring_from(&world, holder, 40);
        Fault::Crash(ring[20]).inflict(&mut world);
        let preferred = [20, 21].map(|place| world.machines[ring[place]].name.clone()).into();
        world.write(Write::Service(address, Some(Spec { preferred, ..world.api.services[&address].clone() })));
        run(&mut world, 0.5);
        assert_eq!(world.holders(address), [ring[21]], "seed {seed}");
    }
}

#[test]
fn a_standby_does_not_wait_its_turn_behind_a_dead_node_that_is_far_from_it() {
    for seed in some_seeds(1..4) {
        let mut world = at_rest(seed, 40, 1);
        let (holder, address) = (busiest(&world), *world.api.services.keys().next().unwrap());
        let ring = ring_from(&world, holder, 40);
        let preferred = [0, 15, 30].map(|place| world.machines[ring[place]].name.clone()).into();
        world.write(Write::Service(address, Some(Spec { preferred, ..world.api.services[&address].clone() })));
        run(&mut world, 1.0);
        let gap = gap_after_crash(&mut world, &[holder, ring[15]]);
        assert!(gap < Duration::from_millis(600) && world.holders(address) == [ring[30]], "seed {seed}: {gap:?}");
    }
}
