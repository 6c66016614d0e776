//! What the faults have done, which is all that the checker may take as an excuse.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::Host;

/// How long a fault, or an address's arrival, may explain a move.
pub const AFTERMATH: Duration = Duration::from_secs(40);
/// For this long a node refuses an address that another program kept removing from it.
pub const REMOVAL_BAR: Duration = Duration::from_secs(3_600);

/// Nodes are counted from 0 here.
#[derive(Clone)]
pub struct Situation {
    pub nodes: Vec<NodeState>,
    pub api_down: Spell,
    pub partition: Spell,
    pub switch_paused: Spell,
    /// Addresses that belong to others, though a Service names them.
    pub foreign: BTreeMap<IpAddr, Squatter>,
    pub history: Vec<(Instant, String)>,
}

#[derive(Clone, Default)]
pub struct NodeState {
    /// Killed or frozen.
    pub agent_down: Spell,
    /// Started while it could not reach the API server, and not yet ready.
    pub uninformed: bool,
    pub off_link: Spell,
    pub off_api: Spell,
    /// It hears the link, and nothing that it sends arrives.
    pub mute: Spell,
    pub flushed: Spell,
    /// Another program removes its addresses as fast as they come.
    pub removing: Spell,
    /// kube-proxy is dead, and its rules are gone.
    pub proxy_down: Spell,
    pub not_ready: Spell,
    /// The only pod of its Service runs elsewhere.
    pub pod_moved: Spell,
    pub mac_changed: Spell,
    /// Its `extip vip` is killed or frozen.
    pub vip_down: Spell,
    /// The server that its `extip vip` checks.
    pub server_down: Spell,
    /// Its side of a partition.
    pub side: bool,
}

#[derive(Clone)]
pub struct Squatter {
    pub host: Host,
    pub node: Option<usize>,
    pub since: Instant,
}

/// Whether something is going on, and when it last was.
#[derive(Clone, Copy, Default)]
pub struct Spell {
    pub active: bool,
    changed: Option<Instant>,
}

impl Spell {
    pub fn set(&mut self, active: bool) {
        *self = Spell { active, changed: Some(Instant::now()) };
    }

    pub fn since(self, moment: Instant) -> bool {
        self.active || self.changed.is_some_and(|changed| changed >= moment)
    }

    pub fn within(self, span: Duration) -> bool {
        self.active || self.changed.is_some_and(|changed| changed.elapsed() <= span)
    }
}

impl NodeState {
    /// Its agent runs, and has seen the cluster.
    pub fn can_act(&self) -> bool {
        !self.agent_down.active && !self.uninformed
    }
}

impl Situation {
    pub fn new(nodes: usize) -> Self {
        Situation {
            nodes: vec![NodeState::default(); nodes],
            api_down: Spell::default(),
            partition: Spell::default(),
            switch_paused: Spell::default(),
            foreign: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    pub fn is_on_link(&self, node: usize) -> bool {
        !self.link_faults(node).iter().any(|spell| spell.active)
    }

    pub fn link_faults(&self, node: usize) -> [Spell; 3] {
        [self.nodes[node].off_link, self.nodes[node].mute, self.switch_paused]
    }

    pub fn can_hold(&self, node: usize) -> bool {
        self.nodes[node].can_act() && self.is_on_link(node) && !self.nodes[node].removing.active
    }

    pub fn hear_each_other(&self, one: usize, other: usize) -> bool {
        let apart = self.partition.active && self.nodes[one].side != self.nodes[other].side;
        self.is_on_link(one) && self.is_on_link(other) && !apart
    }

    pub fn reaches_api(&self, node: usize) -> bool {
        !self.api_down.active && !self.nodes[node].off_api.active
    }

    pub fn all_can_act(&self) -> bool {
        self.nodes.iter().all(NodeState::can_act)
    }

    /// Some agent cannot reach the API server.
    pub fn news_is_held_up(&self) -> bool {
        !(0..self.nodes.len()).all(|node| self.reaches_api(node))
    }

    /// Agents and proxies learn of pods, Leases and conditions from the API server, and back off while it is away.
    pub fn news_is_late(&self) -> bool {
        self.nodes.iter().map(|node| node.off_api).chain([self.api_down]).any(|spell| spell.within(AFTERMATH))
    }

    /// A fault gave this node a cause to lose or to take addresses. Losing the API server is none, nor is a pause of
    /// the switch or a limit on echoes.
    pub fn was_disturbed(&self, node: usize, span: Duration) -> bool {
        let state = &self.nodes[node];
        let on_the_node = [state.agent_down, state.flushed, state.removing, state.proxy_down, state.mac_changed];
        on_the_node.iter().chain(&[state.off_link, state.mute, self.partition]).any(|spell| spell.within(span))
    }

    /// What others took during a pause of the switch goes back to this node, which may lose it again unseen.
    pub fn may_have_regained_and_lost(&self, node: usize, span: Duration) -> bool {
        self.switch_paused.within(span) && self.nodes[node].removing.within(span)
    }

    /// This node may have found the address silent, as it could not hear the node that has it.
    pub fn may_have_missed(&self, node: usize, squatter: &Squatter) -> bool {
        squatter.node.is_some_and(|owner| {
            let spells = [&[self.partition][..], &self.link_faults(owner), &self.link_faults(node)].concat();
            spells.iter().any(|spell| spell.since(squatter.since))
        })
    }
}
