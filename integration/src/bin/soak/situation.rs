//! What the faults have done, which is all that the checker may take as an excuse.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::Host;

/// Nodes are counted from 0 here.
#[derive(Clone)]
pub struct Situation {
    pub nodes: Vec<NodeState>,
    pub api_down: Spell,
    pub partition: Spell,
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
    pub flushed: Spell,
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
            foreign: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    pub fn is_on_link(&self, node: usize) -> bool {
        !self.nodes[node].off_link.active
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

    /// A fault gave this node a cause to lose or to take addresses. Losing the API server is none.
    pub fn was_disturbed(&self, node: usize, span: Duration) -> bool {
        let state = &self.nodes[node];
        [state.agent_down, state.off_link, state.flushed, self.partition].iter().any(|spell| spell.within(span))
    }

    /// This node may have found the address silent, as it could not hear the node that has it.
    pub fn may_have_missed(&self, node: usize, squatter: &Squatter) -> bool {
        squatter.node.is_some_and(|owner| {
            let spells = [self.partition, self.nodes[owner].off_link, self.nodes[node].off_link];
            spells.iter().any(|spell| spell.since(squatter.since))
        })
    }
}
