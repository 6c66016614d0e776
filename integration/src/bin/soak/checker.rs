//! Compares the kernels and the link with what Services want, and allows only for the faults at hand.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use extip_lab::{Host, Recorder};

use crate::Soak;
use crate::evidence::Evidence;
use crate::faults::VETERAN;
use crate::findings::{Case, Kind};
use crate::growth::Growth;
use crate::pings::Pings;
use crate::situation::{AFTERMATH, NodeState, Situation};
use crate::workloads::{self, Workload};
use crate::{control_plane, kept, routed};

pub struct Checker<'a> {
    soak: &'a Soak,
    recorder: Recorder,
    evidence: Evidence,
    pings: Pings,
    growth: Growth,
    routes: routed::Routes,
    control_plane: control_plane::Holders,
    /// The last node to hold each wanted address alone, and when it last did.
    settled: HashMap<IpAddr, (usize, Instant)>,
    /// The node that did so before that one.
    former: HashMap<IpAddr, usize>,
    amiss: BTreeMap<Case, String>,
    moves: usize,
    minutes_told: u64,
}

/// One look at everything. Nodes are counted from 0.
struct View {
    situation: Situation,
    wanted: HashMap<IpAddr, Instant>,
    holders: HashMap<IpAddr, Vec<usize>>,
}

impl<'a> Checker<'a> {
    pub fn new(soak: &'a Soak) -> Self {
        Checker {
            soak,
            recorder: soak.lab.record(),
            evidence: Evidence::new(),
            pings: Pings::new(&soak.lab),
            growth: Growth::default(),
            routes: Default::default(),
            control_plane: Default::default(),
            settled: HashMap::new(),
            former: HashMap::new(),
            amiss: BTreeMap::new(),
            moves: 0,
            minutes_told: 0,
        }
    }

    pub fn check(&mut self) {
        let view = self.look();
        self.check_holders(&view);
        self.check_moves(&view);
        self.check_link(&view);
        self.check_connections(&view);
        self.check_foreign(&view);
        self.check_assignments(&view.situation);
        self.check_agents(&view.situation);
        for (kind, subject, detail) in [self.routes.check(self.soak), self.control_plane.check(self.soak)].concat() {
            self.note(kind, subject, detail);
        }

        let amiss = std::mem::take(&mut self.amiss);
        let found = self.soak.findings.lock().unwrap().judge(&amiss);
        self.evidence.print(&self.soak.lab, &view.situation, &found, &amiss);
        self.tell_progress(&view);
    }

    fn look(&self) -> View {
        let mut holders = HashMap::<_, Vec<_>>::new();
        for (index, node) in self.soak.lab.nodes().iter().enumerate() {
            node.held().into_iter().for_each(|address| holders.entry(address).or_default().push(index));
        }
        let mut wanted = self.soak.services.lock().unwrap().wanted.clone();
        // Every node holds these, and they have checks of their own.
        for address in &routed::ADDRESSES {
            holders.remove(address);
            wanted.remove(address);
        }
        View { situation: self.soak.situation.lock().unwrap().clone(), wanted, holders }
    }

    fn note(&mut self, kind: Kind, subject: impl ToString, detail: String) {
        self.amiss.insert((kind, subject.to_string()), detail);
    }

    fn check_holders(&mut self, view: &View) {
        let situation = &view.situation;
        let can_act = |node: usize| situation.nodes[node].can_act();
        for (address, holders) in &view.holders {
            let clash =
                |one, other| one < other && situation.hear_each_other(one, other) && can_act(one) && can_act(other);
            if holders.iter().any(|one| holders.iter().any(|other| clash(*one, *other))) {
                self.note(Kind::Duplicate, address, held_by(holders));
            }
            if !view.wanted.contains_key(address) && holders.iter().any(|at| can_act(*at) && situation.reaches_api(*at))
            {
                self.note(Kind::Leak, address, held_by(holders));
            }
        }
        let someone_can_take = (0..situation.nodes.len()).any(|node| situation.can_hold(node));
        for address in view.ours() {
            if view.holders(address).iter().any(|node| situation.is_on_link(*node)) || !someone_can_take {
                continue;
            }
            match (self.settled.contains_key(&address), situation.news_is_held_up()) {
                // Only its Lease would tell that an agent is gone while its kernel answers.
                (true, true) if !situation.all_can_act() => {}
                (true, _) => self.note(Kind::Unserved, address, held_by(view.holders(address))),
                (false, false) => self.note(Kind::NeverServed, address, held_by(view.holders(address))),
                (false, true) => {}
            }
        }
    }

    fn check_moves(&mut self, view: &View) {
        let aftermath = self.soak.findings.lock().unwrap().shorten(AFTERMATH);
        self.settled.retain(|address, (_, at)| view.wanted.get(address).is_some_and(|since| since <= at));
        self.former.retain(|address, _| self.settled.contains_key(address));
        for address in view.ours() {
            let [now] = *view.holders(address) else { continue };
            let last = self.settled.insert(address, (now, Instant::now()));
            let Some((before, at)) = last.filter(|(before, _)| *before != now) else { continue };
            self.moves += 1;
            let span = at.elapsed() + aftermath;
            let former = self.former.insert(address, before);
            let explained = [before, now].iter().any(|node| view.situation.was_disturbed(*node, span))
                || former.is_some_and(|node| view.situation.may_have_regained_and_lost(node, span));
            if !explained && !kept::ADDRESSES.contains(&address) && view.wanted[&address].elapsed() > span {
                self.note(Kind::NeedlessMove, address, format!("from n{} to n{}", before + 1, now + 1));
            }
        }
    }

    fn check_link(&mut self, view: &View) {
        for (address, asker) in self.pings.silent(&self.soak.lab, &Vec::from_iter(view.ours())) {
            let holders = view.holders(address);
            if holders.iter().any(|node| view.situation.can_hold(*node)) {
                self.note(Kind::Unanswered, address, format!("for the {}; {}", asker.name(), held_by(holders)));
            }
        }
    }

    fn check_connections(&mut self, view: &View) {
        let situation = &view.situation;
        let can_serve = |node: usize| situation.can_hold(node) && !situation.nodes[node].proxy_down.active;
        // On a Ready node with its pod, a crash loop must move nothing, and no one else can see that the rules are gone.
        let fails_unseen = |node: &usize| {
            let state = &situation.nodes[*node];
            state.proxy_down.active && !state.can_act() && !state.not_ready.active
        };
        let needs_news =
            |node: &NodeState| !node.can_act() || node.proxy_down.within(AFTERMATH) || node.pod_moved.within(AFTERMATH);
        if situation.news_is_late() && situation.nodes.iter().any(needs_news) {
            return;
        }
        for (workload, address) in workloads::refusing(&self.soak.lab) {
            let holders = view.holders(address);
            if workload.nodes(situation).into_iter().any(can_serve) && !holders.iter().any(fails_unseen) {
                self.note(Kind::Unreachable, address, held_by(holders));
            }
        }
    }

    fn check_foreign(&mut self, view: &View) {
        let (situation, nodes) = (&view.situation, self.soak.lab.nodes());
        let own = nodes.iter().flat_map(|node| [node.ipv4(), node.ipv6()].map(|address| (address, &**node)));
        let squatted = situation.foreign.iter().map(|(address, squatter)| (*address, &squatter.host));
        let mut unmarked = HashMap::new();
        let read = |host: &Host| Vec::from_iter(host.addresses().into_iter().filter(|found| !found.is_ours()));
        for (address, host) in own.chain(squatted) {
            let present = unmarked.entry(host.name()).or_insert_with(|| read(host));
            if !present.iter().any(|found| found.ip == address && found.valid_for.is_none()) {
                self.note(Kind::ForeignRemoved, address, format!("gone or changed on {}", host.name()));
            }
        }
        for (address, squatter) in &situation.foreign {
            let should_know = |node: &usize| {
                situation.is_on_link(*node)
                    && situation.nodes[*node].can_act()
                    && !situation.may_have_missed(*node, squatter)
            };
            if view.holders(*address).iter().any(should_know) {
                self.note(Kind::ForeignKept, address, held_by(view.holders(*address)));
            }
        }
        // However briefly, where the node could hear the owner.
        for event in self.recorder.take() {
            let node = nodes.iter().position(|node| node.name() == event.host).expect("a node");
            if let Some(squatter) = situation.foreign.get(&event.address.ip)
                && event.added
                && event.address.is_ours()
                && !situation.link_faults(node).iter().any(|spell| spell.within(AFTERMATH))
                && !situation.may_have_missed(node, squatter)
            {
                self.note(Kind::ForeignBound, event.address.ip, format!("by {}", event.host));
            }
            self.evidence.remember(event);
        }
    }

    fn check_assignments(&mut self, situation: &Situation) {
        let mut services = self.soak.services.lock().unwrap();
        for (kind, address, detail) in std::mem::take(&mut services.wrongs) {
            self.note(kind, address, detail);
        }
        if !situation.api_down.active {
            services.waiting().into_iter().for_each(|name| self.note(Kind::Unassigned, name, String::new()));
        }
    }

    fn check_agents(&mut self, situation: &Situation) {
        let nodes = self.soak.lab.nodes();
        for (node, state) in nodes.iter().zip(&situation.nodes) {
            if !state.agent_down.active && !node.agent().is_running() {
                self.note(Kind::AgentExited, node.name(), String::new());
            }
        }
        self.growth.sample(nodes[VETERAN].agent());
        for what in self.growth.excess() {
            self.note(Kind::Growth, what, self.growth.latest());
        }
    }

    fn tell_progress(&mut self, view: &View) {
        let minutes = self.evidence.started.elapsed().as_secs() / 60;
        if std::mem::replace(&mut self.minutes_told, minutes) == minutes {
            return;
        }
        let summary = self.soak.findings.lock().unwrap().summary();
        let services = self.soak.services.lock().unwrap();
        println!(
            "{minutes} min: {} Services after {} changes, {} addresses, {} faults, {} moves, {} pings; n{} has {}; {summary}",
            services.len(),
            services.events,
            view.wanted.len(),
            view.situation.history.len().div_ceil(2),
            self.moves,
            self.pings.sent,
            VETERAN + 1,
            self.growth.latest(),
        );
    }
}

impl View {
    /// The wanted addresses that belong to no one else, and that any node may hold.
    fn ours(&self) -> impl Iterator<Item = IpAddr> {
        self.wanted
            .keys()
            .copied()
            .filter(|address| !self.situation.foreign.contains_key(address) && !Workload::has_one_pod(*address))
    }

    fn holders(&self, address: IpAddr) -> &[usize] {
        self.holders.get(&address).map_or(&[], Vec::as_slice)
    }
}

fn held_by(holders: &[usize]) -> String {
    format!("held by [{}]", Vec::from_iter(holders.iter().map(|node| format!("n{}", node + 1))).join(", "))
}
