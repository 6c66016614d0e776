//! Runs the agent's pure parts on simulated nodes, under seeded faults and a simulated clock.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `SIMULATION_SEEDS` | The seeds to run, such as `17` or `0..5000` |
//! | `SIMULATION_NODES` | The size of the large cluster |
//! | `SIMULATION_TRACE` | Prints all that the agents do |
//! | `SIMULATION_DIGESTS` | Prints a digest of that for each seed. Two builds behave alike if their digests are equal. |

mod api;
mod checks;
mod faults;
mod kernel;
mod large;
mod machine;
mod plan;
mod sabotage;
mod situations;
mod trace;
mod vip;
mod world;

use std::time::Duration;

use crate::support::seeds;
use checks::{Checks, LOOK_EVERY};
use faults::Fault;
use kernel::LIFETIME;
use plan::{LAN, LOOPBACK, VLAN};
use sabotage::Sabotage;
use world::World;

/// Once faults stop, everything must be right within this.
const CALM_BOUND: Duration = Duration::from_secs(10);

#[test]
fn the_invariants_hold_under_random_faults() {
    let (passed, failed): (Vec<_>, Vec<_>) =
        seeds::chosen_or(1..41).map(|seed| simulate(seed, None)).partition(Result::is_ok);
    let failures: Vec<String> = failed.into_iter().filter_map(Result::err).collect();
    assert!(failures.is_empty(), "replay with scripts/simulate SEED:\n{}", failures.join("\n"));
    let steps: u64 = passed.into_iter().flatten().sum();
    println!("{steps} steps");
}

#[test]
fn the_checks_notice_harm_that_they_were_not_told_of() {
    for (sabotage, invariant) in [
        (Sabotage::MuteNode, "moved without a cause"),
        (Sabotage::MuteForeignHost, "taken from a foreign host"),
        (Sabotage::IgnoreUnbinds, "lasting duplicate"),
        (Sabotage::IgnoreBinds, "not exactly one eligible holder"),
        (Sabotage::IgnoreBinds, "not on every eligible node"),
    ] {
        let caught =
            (1..100).any(|seed| simulate(seed, Some(sabotage)).is_err_and(|failure| failure.contains(invariant)));
        assert!(caught, "nothing reported {invariant:?} under {sabotage:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(3, None), simulate(3, None));
}

/// Returns the number of steps taken.
fn simulate(seed: u64, sabotage: Option<Sabotage>) -> Result<u64, String> {
    let nodes = match seed % 500 {
        0 => 200,
        round if round % 50 == 0 => 30,
        _ => 1 + (seed % 7) as usize,
    };
    let (mut world, mut checks) = (World::new(seed, nodes, sabotage), Checks::default());
    faults::add_services(&mut world, 8, &[LAN, LAN, LAN, VLAN, VLAN, LOOPBACK]);
    let result = (0..6).try_for_each(|_| episode(&mut world, &mut checks));
    world.trace.digest().into_iter().for_each(|digest| println!("digest of seed {seed}: {digest:016x}"));
    result.map(|()| world.steps).map_err(|failure| format!("seed {seed}, {nodes} nodes, at {:?}: {failure}", world.now))
}

/// A few faults pile up and are repaired, and then the cluster must calm down.
fn episode(world: &mut World, checks: &mut Checks) -> Result<(), String> {
    let harmless = world.random.bool();
    (checks.has_cause, checks.was_lossy) = (!harmless, false);
    let (began, mut blocked_at, mut router_was_cut_off) = (world.now, world.now, false);
    for _ in 0..world.random.usize(1..6) {
        let fault = Fault::random(world, harmless);
        checks.was_lossy |= matches!(fault, Fault::Loss | Fault::OneWayLoss(_));
        // A firewall that arrives while an agent is away looks just like a switch that replies for a dead node.
        checks.has_cause |= match fault {
            Fault::BlockEcho => {
                world.machines.iter().any(|machine| machine.agent.as_ref().is_none_or(|agent| agent.stalled))
            }
            Fault::Kill(_) | Fault::Stall(_) | Fault::Restart(_) => {
                world.echo_blocked && world.now - blocked_at < Duration::from_secs(2)
            }
            _ => false,
        };
        blocked_at = if matches!(fault, Fault::BlockEcho) { world.now } else { blocked_at };
        fault.inflict(world);
        router_was_cut_off |= router_is_cut_off_unnoticed(world);
        let longest = [50, 500, 3_000, if harmless { 3_000 } else { 25_000 }][world.random.usize(..4)];
        let span = Duration::from_millis(world.random.u64(..longest));
        watch(world, checks, span)?;
    }
    assert!(!harmless || world.now - began < LIFETIME * 2 / 3);
    faults::repair(world);
    watch(world, checks, CALM_BOUND)?;
    checks.when_calm(world)?;
    if checks.was_lossy || router_was_cut_off {
        world.router_cache.clear();
    }
    Checks::router_knows_holders(world)?;

    // Undoing a drain may move a preferred address back, and so may what follows.
    checks.has_cause = true;
    if world.random.u8(..4) == 0 {
        let node = world.random.usize(..world.machines.len());
        (if world.random.bool() { Fault::Kill(node) } else { Fault::Stall(node) }).inflict(world);
        watch(world, checks, LIFETIME + Duration::from_secs(2))?;
        checks.when_calm(world)?;
        faults::repair(world);
        watch(world, checks, CALM_BOUND)?;
    }
    for node in 0..world.machines.len() {
        if world.machines[node].restriction.is_some() {
            world.set_restriction(node, None);
        }
    }
    watch(world, checks, Duration::from_secs(3))?;
    checks.when_calm(world)
}

/// Nodes that all hear each other cannot tell that the router misses their announcements.
fn router_is_cut_off_unnoticed(world: &World) -> bool {
    let nodes = 0..world.machines.len();
    nodes.clone().all(|node| world.cuts.contains(&(node, world.router())))
        && !world.cuts.iter().any(|(from, to)| nodes.contains(from) && nodes.contains(to))
}

fn watch(world: &mut World, checks: &mut Checks, span: Duration) -> Result<(), String> {
    let end = world.now + span;
    while world.now < end {
        world.run_for(LOOK_EVERY.min(end - world.now));
        checks.always(world)?;
    }
    Ok(())
}
