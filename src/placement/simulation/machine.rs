//! One simulated node: a kernel that outlives its agent, and the agent around the real placement.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use ipnetwork::IpNetwork;

use super::world::{HEARTBEAT, Happening, LIFETIME, World, Write};
use crate::{
    model::{
        Name,
        mac::Mac,
        network::{Link, Network},
        state::State,
    },
    placement::{Action, Config, Event, Mode, Moment, Placement},
};

pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));
/// Frames that a stalled agent's sockets hold.
const INBOX: usize = 300;

pub struct Machine {
    index: usize,
    pub name: Name,
    clock_rate: f64,
    pub powered: bool,
    pub carrier: bool,
    pub reaches_api: bool,
    pub hindrance: Option<State>,
    /// With the time at which each expires.
    pub addresses: BTreeMap<IpAddr, Option<Duration>>,
    pub agent: Option<Agent>,
    pub echoes_sent: u64,
    pub others_sent: u64,
}

pub struct Agent {
    placement: Placement,
    started: Duration,
    pub stalled: bool,
    inbox: Vec<Event>,
    /// How far it has read the API server's log; unset before its first list.
    pub watched: Option<usize>,
    watch_due: Option<Duration>,
    wake_at: Option<Duration>,
    next_heartbeat: Duration,
    next_renewal: Duration,
    expiry: Duration,
}

pub fn mac_of(index: usize) -> Mac {
    Mac([2, 0, 0, 0, (index >> 8) as u8, index as u8])
}

pub fn index_of(mac: Mac) -> usize {
    usize::from(mac.0[4]) << 8 | usize::from(mac.0[5])
}

impl Machine {
    pub fn new(index: usize, clock_rate: f64) -> Self {
        Machine {
            index,
            name: format!("n{index}").into(),
            clock_rate,
            powered: true,
            carrier: true,
            reaches_api: true,
            hindrance: None,
            addresses: BTreeMap::new(),
            agent: None,
            echoes_sent: 0,
            others_sent: 0,
        }
    }

    pub fn own_address(&self) -> IpAddr {
        Ipv4Addr::from_bits(0xc612_0002 + self.index as u32).into()
    }

    pub fn agent_started(&self) -> Option<Duration> {
        self.agent.as_ref().map(|agent| agent.started)
    }

    pub fn network(&self) -> Network {
        let addresses = vec![IpNetwork::new(self.own_address(), 15).unwrap()];
        let (mac, gateways) = (Some(mac_of(self.index)), vec![GATEWAY]);
        Network {
            named_links_missing: false,
            links: vec![Link {
                index: 1,
                name: "eth0".into(),
                mac,
                carrier: self.carrier,
                addresses,
                gateways,
                ..Link::default()
            }],
        }
    }
}

impl World {
    pub fn start_agent(&mut self, index: usize) {
        let (now, machine) = (self.now, &mut self.machines[index]);
        let config = Config {
            node: machine.name.clone(),
            mode: Mode::Auto,
            failover_time: Duration::from_millis(300),
            announce_rate: 5_000,
            heartbeat_period: HEARTBEAT,
            passive: false,
            broken: self.broken,
        };
        let found = machine.addresses.iter().map(|(address, expiry)| Event::Found {
            address: *address,
            link: 1,
            expires: expiry.is_some(),
        });
        machine.agent = Some(Agent {
            placement: Placement::new(config),
            started: now,
            stalled: false,
            inbox: [Event::Network(machine.network())].into_iter().chain(found).collect(),
            watched: None,
            watch_due: None,
            wake_at: None,
            next_heartbeat: now,
            next_renewal: now,
            expiry: now,
        });
        self.nudge_watch(index);
        self.step(index);
    }

    pub fn tell(&mut self, index: usize, event: Event) {
        let Some(agent) = &mut self.machines[index].agent else { return };
        if agent.inbox.len() < INBOX || !matches!(event, Event::Heard(..)) {
            agent.inbox.push(event);
        }
        self.step(index);
    }

    pub fn nudge_watch(&mut self, index: usize) {
        if let Some(agent) = self.machines[index].agent.as_mut().filter(|agent| agent.watch_due.is_none()) {
            let delay = Duration::from_micros(self.random.u64(4_000..20_000));
            agent.watch_due = Some(self.now + delay);
            self.plan(delay, Happening::Wake(index));
        }
    }

    pub fn wake(&mut self, index: usize) {
        let is_due = |at: Option<Duration>| at.is_some_and(|at| at <= self.now);
        if self.machines[index].agent.as_ref().is_some_and(|agent| is_due(agent.wake_at) || is_due(agent.watch_due)) {
            self.step(index);
        }
    }

    pub fn expire(&mut self, index: usize) {
        let now = self.now;
        self.remove_addresses(index, |expiry| expiry.is_some_and(|expiry| expiry <= now));
    }

    pub fn remove_addresses(&mut self, index: usize, gone: impl Fn(Option<Duration>) -> bool) {
        let lost: Vec<_> = self.machines[index].addresses.extract_if(.., |_, expiry| gone(*expiry)).collect();
        lost.into_iter().for_each(|(address, _)| self.tell(index, Event::Lost(address)));
    }

    /// One turn of the agent's loop.
    pub fn step(&mut self, index: usize) {
        let Some(mut agent) = self.machines[index].agent.take_if(|agent| !agent.stalled) else { return };
        let (now, rate) = (self.now, self.machines[index].clock_rate);
        let online = self.api_is_up && self.machines[index].reaches_api;
        let moment = Moment::default() + (now - agent.started).mul_f64(rate);
        if agent.watch_due.take_if(|due| *due <= now).is_some() && online {
            self.read_log(&mut agent);
        }
        for event in std::mem::take(&mut agent.inbox) {
            agent.placement.handle(moment, event);
        }
        if agent.next_renewal <= now {
            (agent.next_renewal, agent.expiry) = (now + LIFETIME / 3, now + LIFETIME);
            let unexpired = self.machines[index].addresses.values_mut().flatten().filter(|expiry| now < **expiry);
            unexpired.for_each(|expiry| *expiry = agent.expiry);
        }
        agent.placement.advance(moment);
        while let Some(action) = agent.placement.next_action() {
            self.perform(index, &agent, action);
        }

        let name = self.machines[index].name.clone();
        let mut writes = Vec::new();
        let (mut due, mut report_due) = (agent.next_renewal, None);
        if online && agent.watched.is_some() {
            if agent.next_heartbeat <= now {
                agent.next_heartbeat = now + HEARTBEAT.div_f64(rate);
                writes.push(Write::Heartbeat(name.clone()));
            }
            if agent.placement.report_due().is_some_and(|due| due <= moment) {
                writes.push(Write::Report(name, Arc::new(agent.placement.report())));
            }
            (due, report_due) = (due.min(agent.next_heartbeat), agent.placement.report_due());
        }
        if let Some(moment_due) = agent.placement.due().into_iter().chain(report_due).min() {
            due = due.min(now + moment_due.since(moment).div_f64(rate) + Duration::from_micros(50));
        }
        if agent.wake_at.is_none_or(|at| at <= now || due < at) {
            agent.wake_at = Some(due);
            self.plan(due - now, Happening::Wake(index));
        }
        self.machines[index].agent = Some(agent);
        writes.into_iter().for_each(|write| self.write(write));
    }

    fn read_log(&self, agent: &mut Agent) {
        let event = |write: &Write| match write.clone() {
            Write::Service(address, Some(rules)) => Event::Wanted(address, Ok(rules)),
            Write::Service(address, None) => Event::Unwanted(address),
            Write::Node(node) => Event::Node(node.name.clone(), Some(node)),
            Write::Report(name, report) => Event::Report(name, Some(report)),
            Write::Heartbeat(name) => Event::Heartbeat(name, HEARTBEAT * 3),
        };
        if let Some(position) = agent.watched.replace(self.log.len()) {
            return agent.inbox.extend(self.log[position..].iter().map(event));
        }
        let mut listed = BTreeSet::new();
        let newest = self.log.iter().rev().filter(|write| match write {
            Write::Service(..) => false,
            Write::Node(node) => listed.insert((0, node.name.clone())),
            Write::Report(name, _) => listed.insert((1, name.clone())),
            Write::Heartbeat(name) => listed.insert((2, name.clone())),
        });
        agent.inbox.extend(newest.map(event).chain([Event::Synced]));
        agent.inbox.extend(
            agent.placement.addresses().filter(|address| !self.services.contains_key(address)).map(Event::Unwanted),
        );
        agent.inbox.extend(self.services.iter().map(|(address, rules)| Event::Wanted(*address, Ok(rules.clone()))));
    }

    fn perform(&mut self, index: usize, agent: &Agent, action: Action) {
        if self.traced && !matches!(action, Action::Send(_, crate::model::frame::Frame { tag: None, .. })) {
            println!("{:>10.4} n{index} {action:?}", self.now.as_secs_f64());
        }
        let machine = &mut self.machines[index];
        match action {
            Action::Bind { address, expires, .. } => {
                if machine.addresses.insert(address, expires.then_some(agent.expiry)).is_none() {
                    self.binds.push((address, index));
                }
                self.plan(Duration::from_micros(500), Happening::Notice(index, agent.started, Event::Bound(address)));
            }
            Action::Adjust { address, expires, .. } => {
                machine.addresses.entry(address).and_modify(|expiry| *expiry = expires.then_some(agent.expiry));
            }
            Action::Unbind(address) => drop(machine.addresses.remove(&address)),
            Action::Send(_, frame) => {
                machine.echoes_sent += u64::from(frame.body.cost() == 0);
                machine.others_sent += u64::from(frame.body.cost());
                self.transmit(index, frame);
            }
            _ => {}
        }
    }
}
