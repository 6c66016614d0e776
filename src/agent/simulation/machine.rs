//! One simulated node, whose agent is the real pipeline and the real turn.

use std::time::Duration;

use super::{
    api::HEARTBEAT,
    kernel::{Kernel, LIFETIME},
    plan,
};
use crate::{
    agent::{
        pipeline::Pipeline,
        surroundings::Fact,
        turn::{Output, Turns},
    },
    claims::AddressFilter,
    kernel::worker::WorkerUpdate,
    kubernetes::store::Update,
    model::{
        Name,
        frame::Frame,
        network::LinkIndex,
        report::{Forwarding, Report},
        state::State,
    },
    placement::{Config, Event, Mode, Moment, Placement},
};

/// Frames that a stalled agent's sockets hold.
const SOCKET_BUFFER: usize = 300;

pub struct Machine {
    pub name: Name,
    pub clock_rate: f64,
    pub powered: bool,
    pub reaches_api: bool,
    /// What its Node object says.
    pub restriction: Option<State>,
    /// What the forwarding check finds.
    pub forwarding: Forwarding,
    /// Its kernel replies from a port's MAC, as a bond does in balance-alb mode.
    pub replies_from_port: bool,
    pub kernel: Kernel,
    pub agent: Option<RunningAgent>,
    pub echoes_sent: u64,
    pub others_sent: u64,
}

pub struct RunningAgent {
    pipeline: Pipeline,
    turns: Turns,
    pub started: Duration,
    pub stalled: bool,
    pub worker_updates: Vec<WorkerUpdate>,
    events: Vec<Event>,
    frames: Vec<(LinkIndex, Frame)>,
    /// How far it has read the API server's log; unset before its first list.
    pub watched: Option<usize>,
    pub watch_due: Option<Duration>,
    pub wake_at: Option<Duration>,
    /// The newest report that has yet to reach the API server.
    pub unwritten: Option<Report>,
}

impl Machine {
    pub fn new(index: usize, clock_rate: f64) -> Self {
        Machine {
            name: format!("n{index}").into(),
            clock_rate,
            powered: true,
            reaches_api: true,
            restriction: None,
            forwarding: Forwarding::Works,
            replies_from_port: false,
            kernel: Kernel::new(plan::network(index)),
            agent: None,
            echoes_sent: 0,
            others_sent: 0,
        }
    }

    /// Its agent runs, and knows its peers. One that has started during an outage does not.
    pub fn is_working(&self) -> bool {
        self.agent.as_ref().is_some_and(|agent| !agent.stalled && agent.watched.is_some())
    }

    pub fn stop_agent(&mut self) {
        self.agent = None;
        self.kernel.worker_ended();
    }

    pub fn start_agent(&mut self, now: Duration) {
        self.stop_agent();
        let config = Config {
            node: self.name.clone(),
            mode: Mode::Auto,
            failover_time: Duration::from_millis(300),
            announce_rate: 5_000,
            heartbeat_period: HEARTBEAT,
            passive: false,
        };
        let mut pipeline = Pipeline::new(self.name.clone(), Placement::new(config), AddressFilter::new(Vec::new(), 32));
        pipeline.network_changed(self.kernel.network.clone());
        for (address, bound) in &self.kernel.addresses {
            pipeline.tell(Event::Found { address: *address, link: bound.link, expires: bound.expires_at.is_some() });
        }
        self.kernel.unfence();
        pipeline.learn(Fact::ProxyHealthy(true));
        pipeline.learn(Fact::Forwarding(self.forwarding));
        pipeline.learn(Fact::ApiServer(Vec::new()));
        self.agent = Some(RunningAgent {
            pipeline,
            turns: Turns::new(LIFETIME, HEARTBEAT),
            started: now,
            stalled: false,
            worker_updates: Vec::new(),
            events: Vec::new(),
            frames: Vec::new(),
            watched: None,
            watch_due: None,
            wake_at: None,
            unwritten: None,
        });
    }
}

impl RunningAgent {
    pub fn tell(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn receive(&mut self, link: LinkIndex, frame: Frame) {
        if self.frames.len() < SOCKET_BUFFER {
            self.frames.push((link, frame));
        }
    }

    /// Takes a turn after it has run for `age` by its own clock. Returns its outputs, and its age at the next turn.
    pub fn turn(&mut self, age: Duration, updates: Vec<Update>) -> (Vec<Output>, Duration) {
        let (pipeline, mut outputs) = (&mut self.pipeline, Vec::new());
        pipeline.now = Moment::START + age;
        self.worker_updates.drain(..).for_each(|update| pipeline.kernel_changed(update));
        self.events.drain(..).for_each(|event| pipeline.tell(event));
        for update in updates {
            pipeline.cluster.apply(update).iter().for_each(|change| pipeline.changed(change));
        }
        let receive =
            |_, heard: &mut dyn FnMut(_, _)| self.frames.drain(..).for_each(|(link, frame)| heard(link, frame));
        let due = self.turns.run(pipeline, receive, |_, output| outputs.push(output));
        (outputs, due.since(Moment::START))
    }
}
