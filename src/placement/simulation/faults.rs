//! What goes wrong in a simulation, and its repair.

use std::time::Duration;

use super::world::{World, service_address};
use crate::{
    model::{
        endpoints::Health,
        rules::{Locality, Rules},
        state::State,
    },
    placement::Event,
};

#[derive(Clone, Debug)]
pub enum Fault {
    // These are no cause to move an address, however they combine, while agents are back in time.
    Restart(usize),
    Kill(usize),
    Stall(usize),
    Loss,
    Delay,
    ApiOutage,
    ApiCut(usize),
    Cordon(usize),
    BlockEcho,
    NewService,
    DeleteService,
    // These are.
    Crash(usize),
    CarrierLoss(usize),
    Flush(usize),
    Drain(usize),
    /// Frames from the first group do not reach the second, and if `both_ways` none come back.
    Partition {
        group: Vec<usize>,
        rest: Vec<usize>,
        both_ways: bool,
    },
    ChangeRules,
}

impl World {
    pub fn random_fault(&mut self, harmless: bool) -> Fault {
        let node = self.random.usize(..self.machines.len());
        match self.random.u8(..if harmless { 11 } else { 22 }) {
            0 => Fault::Restart(node),
            1 => Fault::Kill(node),
            2 => Fault::Stall(node),
            3 => Fault::Loss,
            4 => Fault::Delay,
            5 => Fault::ApiOutage,
            6 => Fault::ApiCut(node),
            7 => Fault::Cordon(node),
            8 => Fault::BlockEcho,
            9 => Fault::NewService,
            10 => Fault::DeleteService,
            11 | 12 => Fault::Crash(node),
            13 => Fault::CarrierLoss(node),
            14 => Fault::Flush(node),
            15 => Fault::Drain(node),
            16 | 17 => Fault::ChangeRules,
            kind => {
                let share = if kind == 18 { 0.0 } else { 0.4 };
                let (group, rest) = (0..=self.router()).partition(|index| *index == node || self.random.f64() < share);
                let (group, rest) = if self.random.bool() { (group, rest) } else { (rest, group) };
                Fault::Partition { group, rest, both_ways: kind != 21 }
            }
        }
    }

    pub fn inflict(&mut self, fault: &Fault) {
        if self.traced {
            println!("{:>10.4} {fault:?}", self.now.as_secs_f64());
        }
        match *fault {
            Fault::Restart(node) if self.machines[node].powered => self.start_agent(node),
            Fault::Restart(_) => {}
            Fault::Kill(node) => self.machines[node].agent = None,
            Fault::Stall(node) => self.machines[node].agent.iter_mut().for_each(|agent| agent.stalled = true),
            Fault::Loss => self.loss = 0.1,
            Fault::Delay => self.most_delay = Duration::from_millis(4),
            Fault::ApiOutage => self.api_is_up = false,
            Fault::ApiCut(node) => self.machines[node].reaches_api = false,
            Fault::BlockEcho => self.echo_blocked = true,
            Fault::Crash(node) => {
                let machine = &mut self.machines[node];
                (machine.powered, machine.agent) = (false, None);
                machine.addresses.clear();
            }
            Fault::CarrierLoss(node) => self.set_carrier(node, false),
            Fault::Flush(node) => self.remove_addresses(node, |_| true),
            Fault::Partition { ref group, ref rest, both_ways } => {
                for (from, to) in group.iter().flat_map(|from| rest.iter().map(move |to| (*from, *to))) {
                    self.cuts.extend([Some((from, to)), both_ways.then_some((to, from))].into_iter().flatten());
                }
            }
            _ if !self.api_is_up => {}
            Fault::Cordon(node) => self.set_hindrance(node, Some(State::Cordoned)),
            Fault::Drain(node) => self.set_hindrance(node, Some(State::Drained)),
            Fault::NewService => self.add_services(3),
            Fault::DeleteService | Fault::ChangeRules => {
                if let Some(address) = self.random.choice(self.services.keys().copied()) {
                    let rules = matches!(fault, Fault::ChangeRules).then(|| self.random_rules());
                    self.set_service(address, rules);
                }
            }
        }
    }

    /// Ends every fault. Some nodes stay drained or cordoned, which is no fault.
    pub fn repair(&mut self) {
        if self.traced {
            println!("{:>10.4} repair", self.now.as_secs_f64());
        }
        (self.loss, self.most_delay, self.api_is_up, self.echo_blocked) =
            (0.0, Duration::from_micros(300), true, false);
        self.cuts.clear();
        for node in 0..self.machines.len() {
            let machine = &mut self.machines[node];
            (machine.powered, machine.reaches_api) = (true, true);
            match &mut machine.agent {
                Some(agent) => agent.stalled = false,
                None => self.start_agent(node),
            }
            if !self.machines[node].carrier {
                self.set_carrier(node, true);
            }
            self.step(node);
            self.nudge_watch(node);
        }
    }

    pub fn add_services(&mut self, count: u32) {
        for _ in 0..count {
            self.set_service(service_address(self.log.len() as u32 % 0x1_0000), Some(Rules::default()));
        }
    }

    fn set_carrier(&mut self, node: usize, carrier: bool) {
        self.machines[node].carrier = carrier;
        self.tell(node, Event::Network(self.machines[node].network()));
    }

    fn random_rules(&mut self) -> Rules {
        let mut some: Vec<_> = (0..self.random.usize(..3))
            .map(|_| self.machines[self.random.usize(..self.machines.len())].name.clone())
            .collect();
        some.sort();
        some.dedup();
        if self.random.bool() {
            return Rules { preferred: some, ..Rules::default() };
        }
        let health = |ready| if ready { Health::Ready } else { Health::Terminating };
        Rules {
            locality: Locality::On(some.into_iter().map(|node| (node, health(self.random.bool()))).collect()),
            ..Rules::default()
        }
    }
}
