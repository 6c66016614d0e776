//! The invariants, judged from the simulated kernels alone.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{api::Spec, plan::LOOPBACK, world::World};
use crate::model::{endpoints::Health, state::State};

/// How long two running agents that hear each other may both hold an address.
const DUPLICATE_BOUND: Duration = Duration::from_secs(5);
pub const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Checks {
    last_holder: BTreeMap<IpAddr, usize>,
    duplicate_since: BTreeMap<(IpAddr, usize, usize), Duration>,
    /// Something has happened since the cluster was last calm that may move addresses.
    pub has_cause: bool,
    /// Frames have been lost at random since then, so a probe or an announcement may have gone unheard.
    pub was_lossy: bool,
}

impl Checks {
    /// What must hold at any time.
    pub fn always(&mut self, world: &mut World) -> Result<(), String> {
        let services = &world.api.services;
        self.last_holder.retain(|address, _| services.contains_key(address));
        for (address, node) in world.binds.drain(..) {
            let Some(spec) = services.get(&address).filter(|spec| spec.link != LOOPBACK) else { continue };
            if let Some(before) = self.last_holder.insert(address, node).filter(|_| !self.has_cause) {
                return Err(format!("moved without a cause: {address} from n{before} to n{node}"));
            }
            if world.foreign.contains(&(address, spec.link)) && !self.has_cause && !self.was_lossy {
                return Err(format!("taken from a foreign host: {address} by n{node}"));
            }
        }

        let mut duplicates = BTreeMap::new();
        for (&address, spec) in services.iter().filter(|(_, spec)| spec.link != LOOPBACK) {
            let holders =
                Vec::from_iter(world.holders(address).into_iter().filter(|node| world.machines[*node].is_working()));
            for (&one, &other) in holders.iter().flat_map(|one| holders.iter().map(move |other| (one, other))) {
                if one < other && world.hears(one, other, spec.link) && world.hears(other, one, spec.link) {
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
        let is_running = |node: &usize| world.machines[*node].is_working();
        let running = || (0..world.machines.len()).filter(is_running);
        for (&address, spec) in &world.api.services {
            let best = running().filter_map(|node| fitness(world, spec, node)).min();
            let is_best = |node: usize| best.is_some() && fitness(world, spec, node) == best;
            let holders = world.holders(address);
            if let Some(node) =
                holders.iter().find(|node| world.machines[**node].kernel.addresses[&address].link != spec.link)
            {
                return Err(format!("on the wrong link: {address} on n{node}"));
            }
            if spec.link == LOOPBACK {
                // A cordoned node keeps the address, and need not take it.
                let must_hold = |node: &usize| is_best(*node) && world.machines[*node].restriction.is_none();
                let has_holder = best.is_none() || !holders.is_empty();
                if !has_holder
                    || running().filter(must_hold).any(|node| !holders.contains(&node))
                    || holders.iter().any(|node| is_running(node) && !is_best(*node) && holders.iter().all(is_running))
                {
                    return Err(format!("not on every eligible node: {address} is on {holders:?}, with {spec:?}"));
                }
                continue;
            }
            match holders[..] {
                [] if best.is_none() => {}
                [holder] if !is_running(&holder) => {}
                [holder] if is_best(holder) => self.last_holder.extend([(address, holder)]),
                _ => {
                    return Err(format!("not exactly one eligible holder: {address} is on {holders:?}, with {spec:?}"));
                }
            }
        }
        let mut held = running().flat_map(|node| world.machines[node].kernel.addresses.keys());
        match held.find(|address| !world.api.services.contains_key(address)) {
            Some(address) => Err(format!("{address} outlives its Service")),
            None => Ok(()),
        }
    }

    /// Announcements are not acknowledged, so this holds only if none was lost.
    pub fn router_knows_holders(world: &World) -> Result<(), String> {
        for &address in world.api.services.keys() {
            if let ([holder], Some(cached)) = (&world.holders(address)[..], world.router_cache.get(&address))
                && holder != cached
            {
                return Err(format!("the router's cache has n{cached} for {address}, which is on n{holder}"));
            }
        }
        Ok(())
    }
}

/// Lower is better, by the documented rules and not by placement's own code.
fn fitness(world: &World, spec: &Spec, node: usize) -> Option<(bool, bool)> {
    let machine = &world.machines[node];
    let health = match &spec.endpoints {
        Some(endpoints) => endpoints.iter().find(|(name, _)| *name == machine.name)?.1,
        None => Health::Ready,
    };
    Some((health != Health::Ready, machine.restriction == Some(State::Drained)))
}
