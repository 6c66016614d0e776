//! One fault at a time, each with the outcome that docs/failover.md guarantees, under many seeds.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{
    api::{HEARTBEAT, Spec, Write},
    faults::{self, Fault},
    plan::{LAN, VLAN, mac_of},
    world::World,
};
use crate::{
    model::{
        endpoints::Health,
        frame::{Body, Frame},
        mac::Mac,
        state::State,
    },
    support::seeds,
};

type Holders = BTreeMap<IpAddr, Vec<usize>>;

pub const LEASE_DURATION: Duration = HEARTBEAT.saturating_mul(3);

/// Calls `test` with three nodes at rest, the one that holds the most addresses, and who holds each.
fn for_each_seed(test: impl Fn(&mut World, usize, Holders)) {
    for_each_seed_with(3, test);
}

fn for_each_seed_with(nodes: usize, test: impl Fn(&mut World, usize, Holders)) {
    for seed in seeds::chosen_or(1..9) {
        println!("seed {seed}");
        let mut world = World::new(seed, nodes, None);
        run(&mut world, 1.0);
        faults::add_services(&mut world, 12, &[LAN, LAN, VLAN]);
        let rest = 8.0 + world.random.f64() * 3.0;
        run(&mut world, rest);
        let busiest = (0..nodes).max_by_key(|node| world.machines[*node].kernel.addresses.len()).unwrap();
        let before = holders(&world);
        assert!(before.values().all(|nodes| nodes.len() == 1));
        world.binds.clear();
        test(&mut world, busiest, before);
    }
}

pub fn run(world: &mut World, seconds: f64) {
    world.run_for(Duration::from_secs_f64(seconds));
}

fn holders(world: &World) -> Holders {
    world.api.services.keys().map(|address| (*address, world.holders(*address))).collect()
}

#[track_caller]
pub fn assert_all_served_without(world: &World, node: usize) {
    for (address, nodes) in holders(world) {
        assert!(nodes.len() == 1 && nodes[0] != node, "{address} is on {nodes:?}, after a fault of n{node}");
        assert_eq!(world.router_cache[&address], nodes[0], "the router's cache for {address}");
    }
}

#[track_caller]
fn assert_nothing_is_bound_for(world: &mut World, seconds: f64) {
    world.binds.clear();
    run(world, seconds);
    assert_eq!(world.binds, []);
}

fn set_spec(world: &mut World, address: IpAddr, change: impl FnOnce(&mut Spec)) {
    let mut spec = world.api.services[&address].clone();
    change(&mut spec);
    world.write(Write::Service(address, Some(spec)));
}

fn put_pods_on(world: &mut World, node: usize) {
    let endpoints = vec![(world.machines[node].name.clone(), Health::Ready)];
    for address in holders(world).into_keys() {
        set_spec(world, address, |spec| spec.endpoints = Some(endpoints.clone()));
    }
}

#[test]
fn an_address_follows_its_only_pod_away_from_a_node_whose_agent_is_dead() {
    for_each_seed(|world, node, _| {
        put_pods_on(world, node);
        run(world, 10.0);
        Fault::Kill(node).inflict(world);
        run(world, 1.0);
        put_pods_on(world, (node + 1) % 3);
        world.run_for(LEASE_DURATION + Duration::from_secs(5));
        assert_all_served_without(world, node);
        faults::repair(world);
        run(world, 5.0);
        assert_all_served_without(world, node);
    });
}

#[test]
fn a_node_without_an_agent_is_fenced_when_it_returns_from_a_partition() {
    for_each_seed(|world, node, _| {
        put_pods_on(world, node);
        run(world, 10.0);
        Fault::Kill(node).inflict(world);
        Fault::Mute(node).inflict(world);
        put_pods_on(world, (node + 1) % 3);
        run(world, 20.0);
        world.cuts.clear();
        run(world, 10.0);
        assert_all_served_without(world, node);
    });
}

#[test]
fn addresses_leave_a_node_that_has_no_agent_and_is_not_ready() {
    for_each_seed(|world, node, _| {
        Fault::KillAll(node).inflict(world);
        world.run_for(LEASE_DURATION + Duration::from_secs(5));
        assert_all_served_without(world, node);
    });
}

#[test]
fn addresses_stay_on_a_ready_node_without_an_agent_and_on_one_that_only_lost_the_api_server() {
    for_each_seed(|world, node, before| {
        Fault::Kill(node).inflict(world);
        assert_nothing_is_bound_for(world, 19.0);
        faults::repair(world);
        run(world, 5.0);
        Fault::ApiCut(node).inflict(world);
        world.set_restriction(node, Some(State::NotReady));
        assert_nothing_is_bound_for(world, 60.0);
        assert_eq!(holders(world), before);
    });
}

#[test]
fn addresses_leave_a_node_that_does_not_forward_unless_none_does() {
    for_each_seed(|world, node, _| {
        Fault::StopForwarding(node).inflict(world);
        run(world, 2.0);
        assert_all_served_without(world, node);
        (0..3).for_each(|node| Fault::StopForwarding(node).inflict(world));
        faults::add_services(world, 3, &[LAN]);
        run(world, 5.0);
        assert!(holders(world).values().all(|nodes| nodes.len() == 1));
    });
}

#[test]
fn addresses_that_are_removed_again_and_again_go_to_a_peer_and_stay_there() {
    for_each_seed(|world, node, _| {
        Fault::RemoveRepeatedly(node).inflict(world);
        run(world, 10.0);
        assert_all_served_without(world, node);
        assert_nothing_is_bound_for(world, 120.0);
    });
}

#[test]
fn after_all_nodes_reboot_the_addresses_of_one_that_has_no_agent_are_served() {
    for_each_seed(|world, node, _| {
        (0..3).for_each(|node| Fault::Crash(node).inflict(world));
        run(world, 30.0);
        world.machines.iter_mut().for_each(|machine| machine.powered = true);
        (0..3).filter(|other| *other != node).for_each(|other| world.start_agent(other));
        run(world, 5.0);
        assert_all_served_without(world, node);
    });
}

#[test]
fn each_address_ends_where_it_was_however_long_the_switch_pauses() {
    for_each_seed(|world, _, before| {
        for pause in [0.2, 0.5, 1.5, 3.0, 7.0, 20.0, 45.0] {
            Fault::SwitchPause.inflict(world);
            run(world, pause);
            faults::repair(world);
            run(world, 12.0);
            assert_eq!(holders(world), before, "after {pause} s");
        }
    });
}

#[test]
fn an_address_that_was_taken_in_a_pause_is_given_back_even_after_it_was_removed_and_restored() {
    for_each_seed(|world, node, before| {
        Fault::SwitchPause.inflict(world);
        run(world, 6.0);
        Fault::Flush((node + 1) % 3).inflict(world);
        run(world, 1.0);
        faults::repair(world);
        run(world, 12.0);
        assert_eq!(holders(world), before);
    });
}

#[test]
fn the_first_holder_does_not_give_way_because_many_kernels_reply_before_their_agents() {
    for_each_seed_with(6, |world, node, before| {
        Fault::SwitchPause.inflict(world);
        run(world, 9.0);
        let others = Vec::from_iter((0..6).filter(|other| *other != node));
        faults::repair(world);
        others.iter().for_each(|other| Fault::Stall(*other).inflict(world));
        let stalled = world.now;
        // Until it has found them alive again, and has asked about its addresses once.
        while world.machines[node].agent.as_ref().is_some_and(|it| it.pipeline.placement.view().peers_alive() < 5) {
            run(world, 0.001);
            assert!(world.now - stalled < Duration::from_secs(5));
        }
        run(world, 0.04);
        let its_own =
            Vec::from_iter(before.into_iter().filter(|(_, nodes)| *nodes == [node]).map(|(address, _)| address));
        assert!(its_own.iter().all(|address| world.holders(*address).len() == 6));
        faults::repair(world);
        assert_nothing_is_bound_for(world, 8.0);
        assert!(its_own.iter().all(|address| world.holders(*address) == [node]));
    });
}

#[test]
fn a_holder_waits_for_a_returning_node_that_is_slow_to_let_go() {
    // The agent may have been about to renew its Lease when it stalled.
    let within_its_lease = (LEASE_DURATION - HEARTBEAT).as_secs_f64() - 0.5;
    for (seconds, api_is_down) in [(within_its_lease, false), (1.5, true)] {
        for_each_seed(|world, node, _| {
            world.api.is_down = api_is_down;
            let rest = (0..=world.foreign_host()).filter(|host| *host != node).collect();
            Fault::Partition { group: vec![node], rest, both_ways: true }.inflict(world);
            run(world, if api_is_down { 40.0 } else { 6.0 });
            let mut others = holders(world);
            others.values_mut().for_each(|nodes| nodes.retain(|other| *other != node));
            faults::repair(world);
            world.api.is_down = api_is_down;
            Fault::Stall(node).inflict(world);
            run(world, seconds);
            faults::repair(world);
            assert_nothing_is_bound_for(world, 8.0);
            assert_eq!(holders(world), others);
        });
    }
}

#[test]
fn an_address_is_taken_at_once_when_both_its_holders_have_given_way() {
    for_each_seed(|world, node, _| {
        let rest = (0..=world.foreign_host()).filter(|host| *host != node).collect();
        Fault::Partition { group: vec![node], rest, both_ways: true }.inflict(world);
        run(world, 6.0);
        Fault::ApiOutage.inflict(world);
        // The others give way to its kernel. Its agent then reads their claims, and gives way too.
        Fault::Stall(node).inflict(world);
        world.cuts.clear();
        run(world, 3.0);
        world.machines[node].agent.as_mut().unwrap().stalled = false;
        world.step(node);
        run(world, 1.5);
        assert!(holders(world).values().all(|nodes| nodes.len() == 1), "{:?}", holders(world));
    });
}

#[test]
fn a_node_does_not_offer_what_it_took_while_it_was_cut_off() {
    for_each_seed(|world, node, _| {
        Fault::StopForwarding(node).inflict(world);
        run(world, 3.0);
        Fault::SwitchPause.inflict(world);
        run(world, 9.0);
        assert!(!world.machines[node].kernel.addresses.is_empty());
        world.cuts.clear();
        world.most_delay = Duration::from_millis(10);
        for _ in 0..4_000 {
            run(world, 0.001);
            let placement = world.machines[node].agent.as_ref().unwrap().pipeline.placement.view();
            assert!(placement.statuses().all(|(_, status)| status.state != State::Offered));
        }
        assert_all_served_without(world, node);
    });
}

#[test]
fn a_node_that_hears_and_cannot_send_settles() {
    for_each_seed(|world, node, _| {
        Fault::Mute(node).inflict(world);
        run(world, 5.0);
        assert_all_served_without(world, node);
        assert_nothing_is_bound_for(world, 60.0);
    });
}

#[test]
fn a_peer_is_known_whatever_its_macs_and_addresses_while_the_api_server_is_down() {
    for fault in [Fault::Bond, Fault::NewMacs, Fault::NewAddresses] {
        for_each_seed(|world, node, _| {
            Fault::ApiOutage.inflict(world);
            fault(node).inflict(world);
            assert_nothing_is_bound_for(world, 45.0);
            Fault::Crash(node).inflict(world);
            run(world, 2.0);
            assert_all_served_without(world, node);
        });
    }
}

#[test]
fn the_failover_of_a_bond_is_as_fast() {
    for_each_seed(|world, node, _| {
        Fault::Bond(node).inflict(world);
        assert_nothing_is_bound_for(world, 10.0);
        Fault::Crash(node).inflict(world);
        run(world, 0.32);
        assert_all_served_without(world, node);
    });
}

#[test]
fn nothing_moves_when_agents_restart_under_a_limit_on_echoes() {
    for_each_seed(|world, _, before| {
        Fault::LimitEcho.inflict(world);
        for node in [0, 1, 2, 0, 1, 2] {
            assert_nothing_is_bound_for(world, 8.0);
            Fault::Kill(node).inflict(world);
            assert_nothing_is_bound_for(world, 3.0);
            Fault::Restart(node).inflict(world);
        }
        assert_eq!(holders(world), before);
    });
}

#[test]
fn an_address_always_has_a_holder_while_its_preferred_node_returns_from_a_partition() {
    for_each_seed(|world, node, before| {
        let preferred = vec![world.machines[node].name.clone()];
        before.keys().for_each(|address| set_spec(world, *address, |spec| spec.preferred = preferred.clone()));
        for round in 0..6 {
            run(world, 12.0);
            assert!(holders(world).values().all(|nodes| *nodes == [node]));
            let rest = (0..=world.foreign_host()).filter(|host| *host != node).collect();
            Fault::Partition { group: vec![node], rest, both_ways: true }.inflict(world);
            let span = 1.0 + world.random.f64() * 5.0;
            run(world, span);
            faults::repair(world);
            for _ in 0..4_000 {
                run(world, 0.002);
                assert!(holders(world).values().all(|nodes| !nodes.is_empty()), "round {round} at {:?}", world.now);
            }
        }
    });
}

#[test]
fn a_slow_foreign_host_keeps_its_address() {
    for delay in [60, 300, 1_500] {
        for_each_seed(|world, _, _| {
            Fault::SlowForeignOwner(Duration::from_millis(delay)).inflict(world);
            let (address, _) = *world.foreign.first().unwrap();
            run(world, 10.0);
            assert_eq!(world.holders(address), [0; 0]);
            assert_nothing_is_bound_for(world, 120.0);
            faults::repair(world);
            run(world, 30.0);
            assert_eq!(world.holders(address).len(), 1);
        });
    }
}

#[test]
fn an_address_that_was_bound_during_an_isolation_is_not_given_to_a_host_that_comes_later() {
    for_each_seed(|world, node, _| {
        let address = faults::add_service(world, LAN);
        let endpoints = vec![(world.machines[node].name.clone(), Health::Ready)];
        set_spec(world, address, |spec| spec.endpoints = Some(endpoints));
        Fault::SwitchPause.inflict(world);
        run(world, 6.0);
        faults::repair(world);
        run(world, 30.0);
        world.foreign.insert((address, LAN));
        let (host, body) = (world.foreign_host(), Body::Announcement { address });
        world.transmit(host, LAN, Frame { from: mac_of(host, LAN), to: Mac::BROADCAST, body, tag: None, node: None });
        run(world, 10.0);
        assert_eq!(world.holders(address), [node]);
    });
}

#[test]
fn a_slow_foreign_host_gets_back_an_address_that_was_restored_or_handed_over_while_provisional() {
    for fault in [Fault::Flush, Fault::Drain] {
        for_each_seed(|world, _, _| {
            Fault::SlowForeignOwner(Duration::from_millis(1_500)).inflict(world);
            let (address, _) = *world.foreign.first().unwrap();
            run(world, 0.5);
            let [holder] = world.holders(address)[..] else { panic!("it is on {:?}", world.holders(address)) };

            fault(holder).inflict(world);
            run(world, 15.0);
            assert_eq!(world.holders(address), [0; 0], "after {:?}", fault(holder));
        });
    }
}

#[test]
fn a_foreign_host_gets_back_an_address_that_was_first_bound_in_a_pause_and_then_restored_or_handed_over() {
    for fault in [Fault::Flush, Fault::Drain] {
        for_each_seed(|world, _, _| {
            Fault::SwitchPause.inflict(world);
            run(world, 1.0);
            Fault::ForeignOwner.inflict(world);
            let (address, _) = *world.foreign.first().unwrap();
            run(world, 6.0);
            // The host does not hear the queries with which the nodes settle who holds the address.
            let owned = std::mem::take(&mut world.foreign);
            world.cuts.clear();
            run(world, 1.0);
            let [holder] = world.holders(address)[..] else { panic!("it is on {:?}", world.holders(address)) };

            fault(holder).inflict(world);
            run(world, 0.5);
            world.foreign = owned;
            run(world, 15.0);
            assert_eq!(world.holders(address), [0; 0], "after {:?}", fault(holder));
        });
    }
}

#[test]
fn a_foreign_host_gets_its_address_back_from_agents_that_started_as_the_switch_paused() {
    for restarted in 1..=3 {
        for_each_seed(|world, node, _| {
            Fault::ForeignOwner.inflict(world);
            let (address, _) = *world.foreign.first().unwrap();
            run(world, 5.0);
            Fault::SwitchPause.inflict(world);
            (0..restarted).for_each(|offset| Fault::Restart((node + offset) % 3).inflict(world));
            run(world, 8.0);
            let (holders, knew) = (world.holders(address), |other: &usize| (other + 3 - node) % 3 >= restarted);
            // A restarted agent may bind it before it finds itself cut off, and then reports that it is free.
            let was_reported_free = |other: &usize| {
                let agent = world.machines[*other].agent.as_ref().unwrap();
                agent
                    .pipeline
                    .placement
                    .view()
                    .peers()
                    .any(|(.., it)| it.holding(address).is_some_and(|it| it.term > 0))
            };
            assert!(!holders.is_empty() && holders.iter().filter(|other| knew(other)).all(was_reported_free));
            world.cuts.clear();
            run(world, 15.0);
            assert_eq!(world.holders(address), [0; 0]);
        });
    }
}

#[test]
fn agents_that_restart_in_an_outage_fail_over_on_their_saved_state_however_often() {
    for_each_seed(|world, node, before| {
        Fault::ApiOutage.inflict(world);
        (0..3).for_each(|node| Fault::Restart(node).inflict(world));
        assert_nothing_is_bound_for(world, 40.0);
        assert_eq!(holders(world), before);
        Fault::Crash(node).inflict(world);
        run(world, 0.4);
        assert_all_served_without(world, node);

        // The saved reports now name the wrong holder.
        world.machines[node].powered = true;
        (0..3).for_each(|node| Fault::Restart(node).inflict(world));
        assert_nothing_is_bound_for(world, 10.0);
        Fault::Crash((node + 1) % 3).inflict(world);
        run(world, 0.4);
        assert_all_served_without(world, (node + 1) % 3);
    });
}

#[test]
fn nothing_is_released_on_the_word_of_the_saved_state() {
    for_each_seed(|world, node, before| {
        // The holder saves rules by which it cannot hold its addresses, before any successor has acted.
        let others = [(node + 1) % 3, (node + 2) % 3];
        others.into_iter().for_each(|other| Fault::Stall(other).inflict(world));
        put_pods_on(world, others[0]);
        run(world, 0.5);
        Fault::ApiOutage.inflict(world);
        (0..3).for_each(|node| Fault::Restart(node).inflict(world));
        assert_nothing_is_bound_for(world, 40.0);
        assert_eq!(holders(world), before);

        faults::repair(world);
        run(world, 5.0);
        assert!(holders(world).values().all(|nodes| *nodes == [others[0]]));
    });
}

#[test]
fn a_move_that_the_saved_state_missed_is_found_on_the_link() {
    for_each_seed(|world, node, before| {
        let (successor, absent) = ((node + 2) % 3, (node + 1) % 3);
        Fault::Kill(absent).inflict(world);
        let name = world.machines[successor].name.clone();
        // The holder keeps the address that an expiry probe asks for first.
        let is_on_lan = |address: &IpAddr| world.api.services[address].link == LAN;
        let moved = before.into_iter().filter(|(address, nodes)| *nodes == [node] && is_on_lan(address)).skip(1);
        for (address, _) in Vec::from_iter(moved) {
            set_spec(world, address, |spec| spec.preferred = vec![name.clone()]);
        }
        run(world, 5.0);
        Fault::ApiOutage.inflict(world);
        Fault::Restart(absent).inflict(world);
        assert_nothing_is_bound_for(world, 8.0);
        // The earlier holder is first in rank, so without it the node with the saved state takes over a second later.
        Fault::Kill(node).inflict(world);
        Fault::Crash(successor).inflict(world);
        run(world, 1.5);
        assert_all_served_without(world, successor);
    });
}
