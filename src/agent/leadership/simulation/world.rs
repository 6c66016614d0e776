//! Agents with the real store, election and allocator, joined to the server by an unreliable network.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::server::{Server, Version, decode};
use crate::{
    ipam::{Action, Allocator, Intent, Outcome, Setting},
    kubernetes::{
        election::{Election, Turn, Written},
        store::{Cluster, Kind, Object, Update},
    },
    model::{Name, balancer::Trouble, mac::Mac, network::Link, pool::PoolStatus, service::ServiceKey},
};

pub const TICK: Duration = Duration::from_millis(10);
pub const STRANGER: Mac = Mac([2, 0, 0, 0, 0, 3]);

/// A part of the fence, taken away to show that the simulation needs it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    LedgerNotInherited,
    NoFreshList,
    UnconditionalStatus,
    UnconditionalLease,
}

pub struct World {
    pub server: Server,
    pub agents: Vec<Agent>,
    pub now: Instant,
    pub random: fastrand::Rng,
    /// Requests are held up, and answers lost.
    pub stormy: bool,
    pub sabotage: Option<Sabotage>,
    pub answering: BTreeSet<IpAddr>,
    pub warnings: Vec<(ServiceKey, Trouble)>,
    pub pool_statuses: BTreeMap<Name, PoolStatus>,
    /// Pools, Nodes and Namespaces, with whether each exists, which reach every agent at once.
    others: Vec<(Kind, Value, bool)>,
    requests: Vec<(Instant, u64, Action)>,
    processes: u64,
}

pub struct Agent {
    pub election: Election,
    pub frozen_until: Instant,
    pub services_stalled_until: Instant,
    pub lease_stalled_until: Instant,
    process: u64,
    cluster: Cluster,
    allocator: Allocator,
    /// How much of the server's history it has seen.
    watched: usize,
    answers: Vec<Answer>,
    stirred: bool,
}

enum Answer {
    Lease(Written),
    Status(Intent, Outcome),
    Survey(IpAddr, Option<Mac>),
    List { request: u64, services: Vec<Version>, watched: usize },
}

impl World {
    pub fn new(seed: u64, agents: usize) -> Self {
        let mut world = World {
            server: Server::default(),
            agents: Vec::new(),
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            stormy: false,
            sabotage: None,
            answering: BTreeSet::new(),
            warnings: Vec::new(),
            pool_statuses: BTreeMap::new(),
            others: Vec::new(),
            requests: Vec::new(),
            processes: 0,
        };
        world.agents = (0..agents).map(|node| world.start(node)).collect();
        world
    }

    /// A new process on that node. The requests of earlier ones may still land.
    pub fn start(&mut self, node: usize) -> Agent {
        self.processes += 1;
        let name = Name::from(format!("n{node}"));
        let link = Link {
            addresses: vec![format!("198.51.100.{}/24", 11 + node).parse().unwrap()],
            gateways: vec!["198.51.100.1".parse().unwrap()],
            ..Link::default()
        };
        let mut agent = Agent {
            election: Election::new(name.clone(), self.random.fork()),
            frozen_until: self.now,
            services_stalled_until: self.now,
            lease_stalled_until: self.now,
            process: self.processes,
            cluster: Cluster::default(),
            allocator: Allocator::new(Setting { node: name, links: vec![link], ..Setting::default() }),
            watched: 0,
            answers: vec![self.list(0)],
            stirred: true,
        };
        for kind in [Kind::AddressPools, Kind::Nodes, Kind::Namespaces] {
            agent.apply(Update::Listed(kind), self.now);
        }
        self.others.iter().for_each(|other| agent.apply(update_of(other), self.now));
        agent
    }

    pub fn publish(&mut self, kind: Kind, json: Value, exists: bool) {
        let other = (kind, json, exists);
        self.agents.iter_mut().for_each(|agent| agent.apply(update_of(&other), self.now));
        self.others.push(other);
    }

    pub fn tick(&mut self) {
        self.now += TICK;
        let now = self.now;
        for (_, process, action) in self.requests.extract_if(.., |(due, ..)| *due <= now).collect::<Vec<_>>() {
            let answer = self.serve(action, process);
            let agent = self.agents.iter_mut().find(|agent| agent.process == process);
            agent.into_iter().zip(answer).for_each(|(agent, answer)| agent.answers.push(answer));
        }
        for index in 0..self.agents.len() {
            for action in self.agents[index].run(&self.server, self.sabotage, now) {
                let one_in = if matches!(action, Action::WriteStatus(_)) { 2 } else { 25 };
                let held_up = self.stormy && self.random.u32(..one_in) == 0;
                let delay = Duration::from_millis(self.random.u64(..if held_up { 4_000 } else { 30 }));
                self.requests.push((now + delay, self.agents[index].process, action));
            }
        }
    }

    fn serve(&mut self, action: Action, process: u64) -> Option<Answer> {
        let (request_lost, answer_lost) = (self.random.u32(..40) == 0, self.random.u32(..40) == 0);
        let (arrives, lost) = (!(self.stormy && request_lost), self.stormy && (request_lost || answer_lost));
        match action {
            Action::WriteLease(write) => {
                let conditional = self.sabotage != Some(Sabotage::UnconditionalLease);
                let written = arrives.then(|| self.server.write_lease(&write, conditional));
                Some(Answer::Lease(written.filter(|_| !lost).unwrap_or(Written::Failed)))
            }
            Action::WriteStatus(intent) => {
                if arrives {
                    self.server.write_status(&intent, self.sabotage != Some(Sabotage::UnconditionalStatus));
                }
                Some(Answer::Status(intent, if lost { Outcome::Failed } else { Outcome::Settled }))
            }
            Action::Survey { address, .. } => {
                Some(Answer::Survey(address, self.answering.get(&address).map(|_| STRANGER)))
            }
            Action::Relist(request) if self.sabotage == Some(Sabotage::NoFreshList) => {
                let agent = self.agents.iter().find(|agent| agent.process == process)?;
                let services = agent.cluster.services.iter().map(|(key, it)| (key.clone(), Some(it.clone()))).collect();
                Some(Answer::List { request, services, watched: agent.watched })
            }
            Action::Relist(request) => Some(self.list(request)),
            Action::WritePool { name, status, .. } => self.pool_statuses.insert(name, status).and(None),
            Action::Warn { service, trouble } => {
                self.warnings.push((service, trouble));
                None
            }
            Action::WatchNamespaces => None,
        }
    }

    fn list(&self, request: u64) -> Answer {
        let services = self.server.services.iter().map(|(key, (_, it))| (key.clone(), Some(it.clone()))).collect();
        Answer::List { request, services, watched: self.server.history.len() }
    }
}

impl Agent {
    fn run(&mut self, server: &Server, sabotage: Option<Sabotage>, now: Instant) -> Vec<Action> {
        if now < self.frozen_until {
            return Vec::new();
        }
        for answer in std::mem::take(&mut self.answers) {
            self.take(answer, sabotage, now);
        }
        while let Some((key, service)) = server.history.get(self.watched).filter(|_| now >= self.services_stalled_until)
        {
            self.watched += 1;
            self.apply(Update::Object(Object::Service(key.clone(), service.clone())), now);
        }
        if now >= self.lease_stalled_until
            && let Some(turn) = self.election.observe(server.lease.clone(), now)
        {
            self.allocator.elected(turn);
        }
        // Polled only when the real agent would be, so that a missing wake-up shows.
        let due = self.allocator.due(&self.election, now).is_some_and(|due| due <= now);
        if std::mem::take(&mut self.stirred) || due {
            return self.allocator.poll(&self.cluster, &mut self.election, now);
        }
        Vec::new()
    }

    fn take(&mut self, answer: Answer, sabotage: Option<Sabotage>, now: Instant) {
        self.stirred = true;
        match answer {
            Answer::Lease(written) => match self.election.written(written, now) {
                Some(Turn::Gained { .. }) if sabotage == Some(Sabotage::LedgerNotInherited) => {
                    self.allocator.elected(Turn::Gained { ledger: "".into() });
                }
                turn => turn.into_iter().for_each(|turn| self.allocator.elected(turn)),
            },
            Answer::Status(intent, outcome) => self.allocator.written(&intent, outcome, now),
            Answer::Survey(address, answer) => self.allocator.surveyed(&self.cluster, address, answer),
            // One watch is in order: a list is never older than what came before it.
            Answer::List { watched, .. } if watched < self.watched => unreachable!("a list from the past"),
            Answer::List { request, services, watched } => {
                self.apply(Update::Relisting(request), now);
                self.apply(Update::Listing(Kind::Services), now);
                services.into_iter().for_each(|(key, it)| self.apply(Update::Object(Object::Service(key, it)), now));
                self.apply(Update::Listed(Kind::Services), now);
                self.watched = watched;
            }
        }
    }

    fn apply(&mut self, update: Update, now: Instant) {
        for change in self.cluster.apply(update) {
            self.stirred = true;
            self.allocator.changed(&self.cluster, &change, now);
        }
    }
}

fn update_of((kind, json, exists): &(Kind, Value, bool)) -> Update {
    let object = decode(*kind, json);
    Update::Object(if *exists { object } else { object.deleted() })
}
