//! The invariants, judged from the simulated kernels alone.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::world::World;
use crate::model::{endpoints::Health, rules::Locality, state::State};

/// How long two running agents that hear each other may both hold an address.
const DUPLICATE_BOUND: Duration = Duration::from_secs(5);
pub const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Checks {
    last_holder: BTreeMap<IpAddr, usize>,
    duplicate_since: BTreeMap<(IpAddr, usize, usize), Duration>,
    /// Something has happened since the cluster was last calm that may move addresses.
    pub has_cause: bool,
}

impl Checks {
    /// What must hold at any time.
    pub fn always(&mut self, world: &mut World) -> Result<(), String> {
        self.last_holder.retain(|address, _| world.services.contains_key(address));
        for (address, node) in world.binds.drain(..).filter(|(address, _)| world.services.contains_key(address)) {
            if let Some(before) = self.last_holder.insert(address, node).filter(|_| !self.has_cause) {
                return Err(format!("moved without a cause: {address} from n{before} to n{node}"));
            }
        }

        // An agent that started during an outage knows of no peers to look for.
        let is_working = |node: usize| {
            world.machines[node].agent.as_ref().is_some_and(|agent| !agent.stalled && agent.watched.is_some())
        };
        let mut duplicates = BTreeMap::new();
        for &address in world.services.keys() {
            let holders: Vec<usize> = world.holders(address).into_iter().filter(|node| is_working(*node)).collect();
            for (&one, &other) in holders.iter().flat_map(|one| holders.iter().map(move |other| (one, other))) {
                if one < other && world.hears(one, other) && world.hears(other, one) {
                    let since = *self.duplicate_since.get(&(address, one, other)).unwrap_or(&world.now);
                    if world.now - since > DUPLICATE_BOUND {
                        return Err(format!("lasting duplicate: {address} on n{one} and n{other}"));
                    }
                    duplicates.insert((address, one, other), since);
                }
            }
        }
        self.duplicate_since = duplicates;
        Ok(())
    }

    /// What must hold once faults have stopped for a while.
    pub fn when_calm(&mut self, world: &World) -> Result<(), String> {
        for (&address, rules) in &world.services {
            let is_running = |node: &usize| world.machines[*node].agent.is_some();
            // Lower is better, by the documented rules and not by placement's own code.
            let fitness = |node: usize| {
                let machine = &world.machines[node];
                let health = match &rules.locality {
                    Locality::On(nodes) => nodes.iter().find(|(name, _)| *name == machine.name)?.1,
                    _ => Health::Ready,
                };
                Some((health, machine.hindrance == Some(State::Drained)))
            };
            let best = (0..world.machines.len()).filter(is_running).filter_map(fitness).min();
            match world.holders(address)[..] {
                [] if best.is_none() => {}
                [holder] if !is_running(&holder) => {}
                [holder] if best.is_some() && fitness(holder) == best => self.last_holder.extend([(address, holder)]),
                ref holders => {
                    return Err(format!(
                        "not exactly one eligible holder: {address} is on {holders:?}, with {rules:?}"
                    ));
                }
            }
        }
        let running = world.machines.iter().filter(|machine| machine.agent.is_some());
        match running.flat_map(|machine| machine.addresses.keys()).find(|address| !world.services.contains_key(address))
        {
            Some(address) => Err(format!("{address} outlives its Service")),
            None => Ok(()),
        }
    }

    /// Announcements are not acknowledged, so this holds only if none was lost.
    pub fn router_knows_holders(world: &World) -> Result<(), String> {
        for &address in world.services.keys() {
            if let ([holder], Some(cached)) = (&world.holders(address)[..], world.router_cache.get(&address))
                && holder != cached
            {
                return Err(format!("the router's cache has n{cached} for {address}, which is on n{holder}"));
            }
        }
        Ok(())
    }
}
