//! The simulated link, API server and clock that the machines share.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;

use super::machine::{GATEWAY, Machine, index_of, mac_of};
use crate::{
    model::{
        Name,
        frame::{Body, Frame},
        mac::Mac,
        node::Node,
        report::Report,
        rules::Rules,
        state::State,
    },
    placement::{Event, Rule},
};

pub const LIFETIME: Duration = Duration::from_secs(30);
pub const HEARTBEAT: Duration = Duration::from_secs(3);

pub struct World {
    pub now: Duration,
    pub random: Rng,
    pub broken: Option<Rule>,
    pub steps: u64,
    /// Prints all that happens, for replaying a failure.
    pub traced: bool,
    pub machines: Vec<Machine>,
    agenda: BTreeMap<(Duration, u64), Happening>,
    planned: u64,

    /// Pairs of sender and receiver whose frames are dropped. The router's index follows the machines'.
    pub cuts: BTreeSet<(usize, usize)>,
    pub loss: f64,
    pub most_delay: Duration,
    pub echo_blocked: bool,
    /// Whom the router last heard announce each address.
    pub router_cache: BTreeMap<IpAddr, usize>,

    pub api_is_up: bool,
    /// Every write so far. A watch is a position in it.
    pub log: Vec<Write>,
    pub services: BTreeMap<IpAddr, Rules>,
    /// Each bind since the checks last looked.
    pub binds: Vec<(IpAddr, usize)>,
}

#[derive(Clone)]
pub enum Write {
    Service(IpAddr, Option<Rules>),
    Node(Arc<Node>),
    Report(Name, Arc<Report>),
    Heartbeat(Name),
}

pub enum Happening {
    /// An agent's timer, or its watch, has something for it.
    Wake(usize),
    Arrival(usize, Frame),
    /// The worker answers an order of the agent that started at the given time.
    Notice(usize, Duration, Event),
    /// Kernels drop what has expired.
    Expiry,
}

impl World {
    pub fn new(seed: u64, nodes: usize, broken: Option<Rule>) -> Self {
        let mut random = Rng::with_seed(seed);
        let machines = (0..nodes).map(|index| Machine::new(index, 0.97 + random.f64() * 0.06)).collect();
        let mut world = World {
            now: Duration::ZERO,
            random,
            broken,
            steps: 0,
            traced: std::env::var_os("SIMULATION_TRACE").is_some(),
            machines,
            agenda: BTreeMap::new(),
            planned: 0,
            cuts: BTreeSet::new(),
            loss: 0.0,
            most_delay: Duration::from_micros(300),
            echo_blocked: false,
            router_cache: BTreeMap::new(),
            api_is_up: true,
            log: Vec::new(),
            services: BTreeMap::new(),
            binds: Vec::new(),
        };
        (0..nodes).for_each(|index| world.set_hindrance(index, None));
        (0..nodes).for_each(|index| world.start_agent(index));
        world.plan(Duration::ZERO, Happening::Expiry);
        world
    }

    pub fn router(&self) -> usize {
        self.machines.len()
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            self.now = next.key().0;
            self.steps += 1;
            match next.remove() {
                Happening::Wake(index) => self.wake(index),
                Happening::Arrival(index, frame) => self.arrive(index, frame),
                Happening::Notice(index, started, event) if self.machines[index].agent_started() == Some(started) => {
                    self.tell(index, event)
                }
                Happening::Notice(..) => {}
                Happening::Expiry => {
                    (0..self.machines.len()).for_each(|index| self.expire(index));
                    self.plan(Duration::from_millis(250), Happening::Expiry);
                }
            }
        }
        self.now = end;
    }

    pub fn plan(&mut self, delay: Duration, happening: Happening) {
        self.planned += 1;
        self.agenda.insert((self.now + delay, self.planned), happening);
    }

    pub fn holders(&self, address: IpAddr) -> Vec<usize> {
        (0..self.machines.len()).filter(|index| self.machines[*index].addresses.contains_key(&address)).collect()
    }

    pub fn hears(&self, from: usize, to: usize) -> bool {
        let is_on_link =
            |index: usize| self.machines.get(index).is_none_or(|machine| machine.powered && machine.carrier);
        is_on_link(from) && is_on_link(to) && !self.cuts.contains(&(from, to))
    }

    pub fn transmit(&mut self, from: usize, frame: Frame) {
        let everyone = 0..=self.router();
        let receivers = if frame.to == Mac::BROADCAST { everyone } else { index_of(frame.to)..=index_of(frame.to) };
        for to in receivers.filter(|to| *to != from) {
            let blocked = self.echo_blocked && matches!(frame.body, Body::Echo { .. });
            if self.hears(from, to) && !blocked && self.random.f64() >= self.loss {
                let delay = self.most_delay.mul_f64(0.2 + self.random.f64() * 0.8);
                self.plan(delay, Happening::Arrival(to, frame));
            }
        }
    }

    pub fn write(&mut self, write: Write) {
        self.log.push(write);
        (0..self.machines.len()).for_each(|index| self.nudge_watch(index));
    }

    pub fn set_service(&mut self, address: IpAddr, rules: Option<Rules>) {
        match &rules {
            Some(rules) => self.services.insert(address, rules.clone()),
            None => self.services.remove(&address),
        };
        self.write(Write::Service(address, rules));
    }

    pub fn set_hindrance(&mut self, index: usize, hindrance: Option<State>) {
        self.machines[index].hindrance = hindrance;
        self.write(Write::Node(Arc::new(Node {
            name: self.machines[index].name.clone(),
            hindrance,
            ..Node::default()
        })));
    }

    fn arrive(&mut self, index: usize, frame: Frame) {
        let owns = |address| match self.machines.get(index) {
            Some(machine) => machine.own_address() == address || machine.addresses.contains_key(&address),
            None => address == GATEWAY,
        };
        let reply = match frame.body {
            Body::Echo { target, .. } if owns(target) => Some(Body::EchoReply),
            Body::Question { source, target } if owns(target) => Some(Body::Answer { address: target, asker: source }),
            _ => None,
        };
        if let Some(body) = reply {
            self.transmit(index, Frame { from: mac_of(index), to: frame.from, body, tag: None });
        }
        match frame.body {
            Body::Announcement { address } if index == self.router() => {
                self.router_cache.insert(address, index_of(frame.from));
            }
            Body::Echo { .. } => {}
            _ if index == self.router() => {}
            _ => self.tell(index, Event::Heard(1, frame)),
        }
    }
}

pub fn service_address(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0xc612_8000 + number).into()
}
