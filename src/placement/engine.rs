//! Joins the state machines: hands each event to the one that it is for, and carries out what they return.

use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use super::{
    addresses::Addresses,
    config::Config,
    context::Context,
    detection::{Finding, LeaseState, PeerLink, Target},
    event::{Action, Event, Notice},
    layer2::{AddressChecks, Message, Outgoing, PendingFrame},
    local::LinkChange,
    ownership::{self, AddressState, Desired, Effect, Input, Sender},
    report::ReportState,
    time::Moment,
    view::PlacementView,
};
use crate::{
    model::{
        Name,
        bgp::SessionReport,
        frame::{Body, Frame, Tag},
        limits::ADDRESSES_PER_NODE,
        mac::Mac,
        network::{Link, LinkIndex, choose_link},
        node::Node,
        report::Report,
        rules::Rules,
        state::State,
    },
    support::interner::Interner,
};

/// Reviews in one `advance`, so that frames and echoes get their turn in between.
const REVIEWS_PER_TURN: usize = 256;
/// Fewer if their selectors are long, or the nodes many: a review judges each node by the address's rules.
const COMPARISONS_PER_TURN: usize = 65_536;

/// Call it in this order, again and again:
///
/// 1. [`handle`](Self::handle) each event that is waiting, received frames included.
/// 2. [`advance`](Self::advance) once.
/// 3. Carry out each [`next_action`](Self::next_action), and write the [`report`](Self::report) if it is due.
/// 4. Sleep until [`due`](Self::due), or until the next event.
pub struct Placement {
    context: Context,
    addresses: Addresses,
    checks: AddressChecks,
    report: ReportState,
    rules: Interner<Rules>,
    actions: VecDeque<Action>,
    /// The restriction despite which this node was last said to serve, so that it is said once.
    last_resort: Option<State>,
}

impl Placement {
    pub fn new(config: Config) -> Self {
        let (addresses, checks, rules, actions, last_resort) = Default::default();
        Placement {
            context: Context::new(config),
            addresses,
            checks,
            report: ReportState::new(),
            rules,
            actions,
            last_resort,
        }
    }

    pub fn view(&self) -> PlacementView<'_> {
        PlacementView { addresses: &self.addresses, context: &self.context }
    }

    pub fn set_wall_clock(&mut self, seconds_since_1970: u32) {
        self.report.wall_clock = seconds_since_1970;
    }

    /// Takes in an event. Decisions follow at the next `advance`.
    pub fn handle(&mut self, now: Moment, event: Event) {
        self.context.now = now;
        let (mut concerns_all, mut profile_changed) = (false, false);
        match event {
            Event::Found { address, link, expires } => self.adopt(address, link, expires),
            Event::Wanted(address, rules) => self.want(address, rules, Desired::Wanted),
            Event::Saved(address, rules) => self.want(address, Ok(rules), Desired::Saved),
            Event::Unwanted(address) => self.forget(address),
            Event::CheckAddress(address, interfaces) => self.check_address(address, &interfaces),
            Event::Synced => self.context.membership.set_synced(now),
            Event::Node(name, node) => self.node_changed(name, node),
            Event::Report(name, report) if name == *self.context.membership.own_name() => self.own_report_seen(report),
            Event::Report(name, report) => self.peer_reported(&name, report),
            Event::RewriteReport => self.report.changed(),
            Event::ReportStale(name, is_stale) => self.context.membership.set_report_stale(&name, is_stale),
            Event::Heartbeat(name, timeout) => {
                concerns_all = self.context.membership.renewed(&name, timeout, now);
                if name == *self.context.membership.own_name() {
                    self.remove_gone_peers();
                }
            }
            Event::HeartbeatListed(name, timeout) => self.context.membership.listed(&name, timeout, now),
            Event::HeartbeatRound(summary) => {
                concerns_all = self.context.membership.round_ended(&summary, now);
                self.remove_gone_peers();
            }
            Event::Moves(moves) => {
                let before = std::mem::replace(&mut self.context.moves, moves.into_iter().collect());
                concerns_all = before != self.context.moves;
            }
            Event::ProxyHealth(healthy) => profile_changed = self.context.local.set_proxy_health(healthy),
            Event::Forwarding(forwarding) => profile_changed = self.context.local.set_forwarding(forwarding),
            Event::Sessions(sessions) => self.sessions_changed(sessions),
            Event::Network(network) => {
                let changes = self.context.local.set_network(network, now);
                self.links_changed(changes);
            }
            Event::Bound(address) => self.apply(address, Input::Bound),
            Event::BindFailed(address, error) => self.apply(address, Input::BindFailed(error)),
            Event::Lost(address) => self.apply(address, Input::Lost),
            Event::Expired => self.apply_to_all(Input::LifetimeOver),
            Event::Heard(link, frame) => self.frame_heard(link, frame),
        }
        if profile_changed {
            self.report.changed();
        }
        if concerns_all || profile_changed {
            self.addresses.review_all();
        }
        self.act_on_findings();
    }

    /// Does what is due, or a bounded part of it. From here on, silence counts as an answer.
    pub fn advance(&mut self, now: Moment) {
        self.context.now = now;
        self.context.membership.arrange_ring();
        self.detect_failures();
        for address in self.checks.poll(&mut self.context.pacer, now) {
            self.actions.push_back(Action::AddressChecked { address, replier: None });
        }
        let (members, mut comparisons) = (self.context.membership.peers().len() + 1, 0);
        for _ in 0..REVIEWS_PER_TURN {
            let Some(address) = self.addresses.next_to_review(now) else { break };
            self.review(address);
            let rules = self.addresses.get(address).and_then(AddressState::rules);
            comparisons += members * (1 + rules.map_or(0, Rules::size));
            if comparisons >= COMPARISONS_PER_TURN {
                break;
            }
        }
        self.send_paced_frames();
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// When `advance` is next needed.
    pub fn due(&self) -> Option<Moment> {
        let now = self.context.now;
        if self.addresses.has_reviews_waiting() {
            return Some(now);
        }
        self.next_timeout().into_iter().chain(self.context.pacer.due(now)).min()
    }

    /// When the next wait for a reply ends. From then on, every received frame must be handled before `advance`.
    pub fn next_timeout(&self) -> Option<Moment> {
        [self.addresses.next_timer(), self.checks.due(), self.context.detector.due()].into_iter().flatten().min()
    }

    /// When `report` should next be written; unset while it would say nothing new.
    pub fn report_due(&self) -> Option<Moment> {
        self.report.due()
    }

    pub fn report(&mut self) -> Report {
        self.report.build(&self.addresses, &self.context)
    }

    // Which addresses there are.

    fn adopt(&mut self, ip: IpAddr, link: LinkIndex, expires: bool) {
        if self.addresses.get(ip).is_none() {
            self.addresses.insert(ip, AddressState::adopted(link, expires, self.context.now));
            self.context.held += 1;
        }
    }

    fn want(&mut self, ip: IpAddr, rules: Result<Rules, State>, desired: fn(Arc<Rules>) -> Desired) {
        if let Ok(rules) = &rules {
            let changes = self.context.local.add_pool_links(&rules.interfaces);
            self.links_changed(changes);
        }
        let desired = rules.map_or_else(Desired::Refused, |rules| desired(self.rules.intern(rules)));
        match self.addresses.get(ip) {
            Some(_) => self.apply(ip, Input::Desired(desired)),
            None => self.addresses.insert(ip, AddressState::new(ip, desired, &self.context)),
        }
    }

    fn forget(&mut self, ip: IpAddr) {
        self.change(ip, |address, context| ((), ownership::handle(ip, address, Input::Unwanted, context)));
        let Some(row) = self.addresses.remove(ip) else { return };
        if row.published {
            self.report.changed();
        }
        let was_held = row.status.is_some_and(|status| status.state.is_held());
        self.actions.push_back(Action::Changed { address: ip, status: None, was_held, published: false });
        if self.addresses.is_empty() {
            self.context.detector.stop_monitoring(|_| true);
        }
    }

    fn check_address(&mut self, address: IpAddr, interfaces: &[Name]) {
        let Context { local, pacer, now, .. } = &mut self.context;
        let links = local.network().candidates(|name| interfaces.contains(name));
        let link =
            choose_link(&links, address, interfaces).map(|link| link.index).filter(|link| local.can_send_on(*link));
        match (local.network().owner_of(address), link) {
            (None, Some(link)) => self.checks.start(address, link, pacer, *now),
            (own, _) => {
                let replier = own.map(|link| link.mac.unwrap_or_default());
                self.actions.push_back(Action::AddressChecked { address, replier });
            }
        }
    }

    // Ownership.

    fn apply(&mut self, ip: IpAddr, input: Input) {
        if self.addresses.get(ip).is_some_and(|address| ownership::concerns(ip, address, &input, &self.context)) {
            self.change(ip, |address, context| ((), ownership::handle(ip, address, input, context)));
            self.addresses.review_soon(ip);
        }
    }

    fn apply_to_all(&mut self, input: Input) {
        let concerned =
            self.addresses.rows().filter(|(ip, row)| ownership::concerns(*ip, &row.address, &input, &self.context));
        for ip in concerned.map(|(ip, _)| ip).collect::<Vec<_>>() {
            self.apply(ip, input.clone());
        }
    }

    fn review(&mut self, ip: IpAddr) {
        let conclusion = loop {
            match self.change(ip, |address, context| ownership::review(ip, address, context)) {
                Some(Some(conclusion)) => break conclusion,
                // It was released, and is now reviewed as an address that this node does not hold.
                Some(None) => {}
                None => return,
            }
        };
        self.addresses.reviewed(ip, conclusion.next_review);
        let row = self.addresses.row_mut(ip);
        self.actions.extend(row.and_then(|row| self.report.record(ip, row, conclusion, &self.context)));
    }

    /// Runs one step of an address's state machine, and carries out its effects. Unset if there is no such address.
    fn change<T>(
        &mut self,
        ip: IpAddr,
        step: impl FnOnce(&mut AddressState, &Context) -> (T, Vec<Effect>),
    ) -> Option<T> {
        let row = self.addresses.row_mut(ip)?;
        let (was_held, holder) = (row.address.binding().is_some(), row.address.holder());
        let (result, effects) = step(&mut row.address, &self.context);
        let Context { local, membership, detector, pacer, removals, now, held, .. } = &mut self.context;
        for effect in effects {
            match effect {
                Effect::Act(action) => self.actions.push_back(action),
                Effect::Queue(frame, priority) if row.queued.insert(frame, priority) => pacer.push(ip, frame, priority),
                Effect::Queue(..) => {}
                Effect::Monitor(key, paths) => detector.monitor(key, membership.ring_offset(key.1), paths),
                Effect::Visit(key) => detector.visit(key, *now),
                Effect::Watch(key) => detector.watch(key, *now),
                Effect::Unwatch(key) => detector.unwatch(key),
                Effect::CheckIsolation(link) => local
                    .link(link)
                    .into_iter()
                    .for_each(|link| pacer.charge(detector.check_isolation(link, *now), *now)),
                Effect::RememberGateway(link, gateway) => detector.remember_gateway(link, gateway),
                Effect::Removed => removals.note(ip, *now),
                Effect::TermRaised => self.report.changed(),
                Effect::HeldSince(since) => row.since = since,
                Effect::LastResort(state) if self.last_resort.replace(state) == Some(state) => {}
                Effect::LastResort(state) => self.actions.push_back(Action::Notice(Notice::LastResort(state))),
            }
        }
        if row.address.holder() != holder {
            self.actions.push_back(Action::HolderChanged(ip));
        }
        let was_full = *held == ADDRESSES_PER_NODE;
        *held = *held + usize::from(row.address.binding().is_some()) - usize::from(was_held);
        if was_full && *held < ADDRESSES_PER_NODE {
            self.addresses.review_all();
        }
        Some(result)
    }

    // Membership and links.

    fn node_changed(&mut self, name: Name, node: Option<Arc<Node>>) {
        let restriction = node.as_ref().and_then(|node| node.restriction);
        if name == *self.context.membership.own_name() && restriction != self.last_resort {
            self.last_resort = None;
        }
        let membership = &mut self.context.membership;
        // A review judges every member for every address, and a node without an agent changes none of that.
        if name == *membership.own_name() || membership.id_of(&name).is_some() {
            self.addresses.review_all();
        }
        membership.set_node(name, node);
    }

    /// Our report from before a restart has the terms and ages of the addresses that we have adopted.
    fn own_report_seen(&mut self, report: Option<Arc<Report>>) {
        let Some(report) = report else { return self.report.changed() };
        if !self.context.membership.is_synced() {
            if self.context.held > 0 && self.context.sessions.is_empty() {
                self.context.sessions = report.sessions.clone();
            }
            for entry in report.entries().filter(|entry| entry.status.state.is_held()) {
                let cause = entry.status.cause.filter(|_| entry.status.state == State::Held);
                self.apply(entry.address, Input::Recalled { term: entry.term, cause, since: entry.since });
            }
        }
    }

    /// Routers keep the routes of the agent before, so its sessions are reported until ours have had time to come up.
    fn sessions_changed(&mut self, mut sessions: Vec<SessionReport>) {
        let before = &self.context.sessions;
        for session in sessions.iter_mut().filter(|session| session.is_starting) {
            if let Some(kept) = before.iter().find(|old| old.peer == session.peer && old.graceful_restart) {
                session.clone_from(kept);
            }
        }
        if !SessionReport::carry_the_same(before, &sessions) {
            self.addresses.review_all();
        }
        if *before != sessions {
            self.context.sessions = sessions;
            self.report.changed();
        }
    }

    fn peer_reported(&mut self, name: &Name, report: Option<Arc<Report>>) {
        let Context { membership, detector, now, .. } = &mut self.context;
        let Some(report) = report else {
            membership.report_deleted(name);
            return self.remove_gone_peers();
        };
        let change = membership.set_report(name, report.clone(), *now);
        if change.profile_changed {
            detector.forget_paths(|peer| peer == change.peer);
        }
        if change.profile_changed || !SessionReport::carry_the_same(&change.before.sessions, &report.sessions) {
            self.addresses.review_all();
        }
        for address in change.before.differences(&report) {
            let held_under = change.before.holding(address).map(|entry| entry.term);
            self.apply(address, Input::Reported { peer: change.peer, held_under });
        }
    }

    fn remove_gone_peers(&mut self) {
        for gone in self.context.membership.remove_gone() {
            self.context.detector.stop_monitoring(|(_, peer)| peer == gone);
            self.addresses.review_all();
        }
    }

    fn links_changed(&mut self, changes: Vec<LinkChange>) {
        for change in changes {
            match change {
                // The carrier may be back before the next review, which must then watch and announce afresh.
                LinkChange::LostCarrier(link) => {
                    self.apply_to_all(Input::MonitorsDropped(link));
                    self.apply_to_all(Input::MayBeContested(link));
                    self.context.detector.carrier_lost(link);
                }
                LinkChange::GainedCarrier(_) if self.context.membership.peers().len() == 0 => {}
                LinkChange::GainedCarrier(link) => self.context.detector.carrier_gained(link, self.context.now),
                LinkChange::NewMac(link) => self.apply_to_all(Input::MacChanged(link)),
                LinkChange::Profile => {
                    self.context.detector.forget_paths(|_| true);
                    self.report.changed();
                    self.addresses.review_all();
                }
                LinkChange::ControlPlane => self.report.changed(),
                LinkChange::Addresses => self.addresses.review_all(),
                LinkChange::Port { port, master } => {
                    self.actions.push_back(Action::Notice(Notice::Port { port, master }))
                }
            }
        }
    }

    // Failure detection.

    fn detect_failures(&mut self) {
        let Context { local, detector, pacer, now, .. } = &mut self.context;
        if pacer.has_queries_waiting() {
            detector.extend_hold_down(*now);
        }
        detector.poll(*now, &local.profile().links);
        self.act_on_findings();

        let Context { membership, detector, now, .. } = &mut self.context;
        let find = |key: PeerLink, target| {
            let (ip, address) = match target {
                Target::After(last) => self.addresses.circle_after(last).find(|(_, it)| it.watched() == Some(key))?,
                Target::Same(ip) => (ip, self.addresses.get(ip).filter(|it| it.watched() == Some(key))?),
            };
            Some((ip, membership.peer(key.1)?.mac_for(ip, address.rules()?)?))
        };
        let lease_of = |id| match membership.peer(id) {
            Some(peer) if peer.lease_is_stale(*now) => LeaseState::Stale,
            Some(peer) if peer.is_silent(*now) => LeaseState::Silent,
            Some(peer) if !peer.has_renewed => LeaseState::Unverified,
            _ => LeaseState::Renewed,
        };
        detector.poll_expiry(*now, lease_of, find);
        self.act_on_findings();
    }

    fn act_on_findings(&mut self) {
        for finding in self.context.detector.take_findings() {
            match finding {
                Finding::Send(link, frame) => self.send(link, frame),
                Finding::Died(key) => {
                    // To a node that is cut off, all peers are dead. It has said so once.
                    if !self.context.detector.is_cut_off(key.0) {
                        self.notify(key, |peer, link| Notice::PeerLost { peer, link });
                    }
                    // Its addresses come first. For the others, it only changes who could take over.
                    self.apply_to_all(Input::PeerDied(key.1));
                    self.addresses.review_all();
                }
                Finding::Revived(key) => {
                    self.notify(key, |peer, link| Notice::PeerBack { peer, link });
                    self.apply_to_all(Input::MayBeContested(key.0));
                    self.addresses.review_all();
                }
                Finding::AddressesExpired(peer) => {
                    self.context.membership.addresses_expired(peer, self.context.now);
                    self.apply_to_all(Input::PeerExpired(peer));
                    self.addresses.review_all();
                }
                Finding::AgentSilent(peer) => {
                    if self.context.membership.agent_silent(peer, self.context.now) {
                        self.addresses.review_all();
                    }
                }
                Finding::CutOff(link) => {
                    let notice = self.context.local.link(link).map(|link| Notice::CutOff { link: link.name.clone() });
                    self.actions.extend(notice.map(Action::Notice));
                    self.report.changed();
                }
                Finding::Reconnected(link) => {
                    self.apply_to_all(Input::MayBeContested(link));
                    self.addresses.review_all();
                    self.report.changed();
                }
                Finding::EchoBlocked(key) => {
                    if self.context.detector.peers_blocking_echo().count() == 1 {
                        self.notify(key, |peer, link| Notice::EchoBlocked { peer, link });
                    }
                    self.report.changed();
                }
                Finding::EchoWorks => self.report.changed(),
                Finding::HoldDownOver => {
                    self.addresses.review_all();
                    self.report.changed();
                }
            }
        }
    }

    fn notify(&mut self, (link, peer): PeerLink, notice: impl FnOnce(Name, Name) -> Notice) {
        if let Some((peer, link)) = self.context.membership.peer(peer).zip(self.context.local.link(link)) {
            self.actions.push_back(Action::Notice(notice(peer.name.clone(), link.name.clone())));
        }
    }

    // Layer 2.

    fn frame_heard(&mut self, link: LinkIndex, frame: Frame) {
        let knows_every_peer = self.context.knows_every_peer();
        let Context { local, membership, detector, now, .. } = &mut self.context;
        // A second interface of ours on the same link hears us, and replies for our addresses.
        let is_ours = |mac| local.network().links.iter().flat_map(Link::macs).any(|own| own == mac);
        let is_from_us =
            is_ours(frame.from) || (frame.tag.and(frame.node).is_some() && frame.node == membership.own_id());
        if !local.can_send_on(link) || !frame.from.is_unicast() || is_from_us {
            return;
        }
        let to_us = local.link(link).is_some_and(|link| link.macs().any(|own| own == frame.to));
        let sender = Sender { mac: frame.from, peer: membership.identify(frame) };
        let peer = sender.peer.and_then(|id| Some((id, membership.peer(id)?.renewed_at)));
        detector.frame_heard(link, frame, to_us, peer, *now);
        if sender.peer.is_some_and(|id| frame.tag.is_some() && membership.agent_heard(id)) {
            self.addresses.review_all();
        }
        let may_be_peer = sender.peer.is_some() || !knows_every_peer;
        // A host may also reply to a probe by broadcast (RFC 5227, 2.6).
        let is_reply_to_us = matches!(frame.body, Body::Reply { requester, .. } if to_us || (requester.is_none() && frame.to == Mac::BROADCAST));
        let in_use = Input::InUse { link, sender, is_reply_to_us };
        let is_held = |address| self.view().binding(address).is_some();
        match Message::of(frame) {
            Some(Message::Claim { address, claim, is_query }) => {
                self.address_heard(link, address, sender, Input::Claimed { link, sender, claim, is_query })
            }
            Some(Message::InUse(address)) => self.address_heard(link, address, sender, in_use),
            Some(Message::UsedAsSource(address)) if is_held(address) => {
                self.address_heard(link, address, sender, in_use)
            }
            Some(Message::Yielded(address)) if let Some(peer) = sender.peer => {
                self.apply(address, Input::Yielded(link, peer))
            }
            Some(Message::Fenced(address)) if is_held(address) => {
                self.actions.push_back(Action::Unfence);
                self.apply(address, Input::MayBeContested(link));
            }
            Some(Message::AgentRequest { source, target }) if may_be_peer => self.reply(link, frame, source, target),
            _ => {}
        }
    }

    /// The sender has the address.
    fn address_heard(&mut self, link: LinkIndex, address: IpAddr, sender: Sender, input: Input) {
        if self.checks.reply_heard(address, link) {
            self.actions.push_back(Action::AddressChecked { address, replier: Some(sender.mac) });
        }
        let Context { membership, detector, now, .. } = &mut self.context;
        if let Some(peer) = sender.peer {
            let is_tagged = matches!(input, Input::Claimed { .. });
            detector.address_heard((link, peer), address, is_tagged, membership.is_current(*now), *now);
        }
        self.apply(address, input);
    }

    /// Adds to our kernel's reply that an agent runs here, and under what term it holds the address.
    fn reply(&mut self, link: LinkIndex, request: Frame, requester: Option<IpAddr>, ip: IpAddr) {
        let Some(own) = self.context.local.link(link) else { return };
        let state = self.addresses.get(ip);
        let held_here = state.filter(|state| state.binding().is_some_and(|(on, _)| on == link));
        let (address, tag) = match held_here.and_then(|state| state.claim(&self.context)) {
            Some(claim) => (ip, Tag::Claim(claim)),
            None if own.owns(ip) => (ip, Tag::Agent),
            // A peer checks on us by an address that we no longer have, so it is told what we have now, if anything.
            None if state.is_none() && requester.is_some() && request.to != Mac::BROADCAST => {
                let none = if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
                (requester.and_then(|peer| own.source_for(peer)).unwrap_or(none), Tag::Agent)
            }
            None => return,
        };
        self.send(link, Outgoing { to: request.from, body: Body::Reply { address, requester }, tag: Some(tag) });
    }

    fn send_paced_frames(&mut self) {
        let now = self.context.now;
        while let Some((ip, pending, priority)) = self.context.pacer.pop(now) {
            self.addresses.row_mut(ip).into_iter().for_each(|row| row.queued.remove(pending, priority));
            let (address, context) = (self.addresses.get(ip), &self.context);
            let (bound_on, claim) =
                (address.and_then(AddressState::bound_on), address.and_then(|it| it.claim(context)));
            let probe = Body::Request { source: None, target: ip };
            let mut to = Mac::BROADCAST;
            let (link, body, tag) = match pending {
                PendingFrame::Announcement => (bound_on, Body::Announcement { address: ip }, claim.map(Tag::Claim)),
                PendingFrame::Query => (bound_on, probe, claim.map(Tag::Claim)),
                PendingFrame::Yielded => (address.and_then(|it| it.link(ip, context)), probe, Some(Tag::Yielded)),
                PendingFrame::Probe => match address.and_then(|state| Some((state, state.queued_probe()?))) {
                    Some((state, queued)) if queued.sends_fence() => {
                        let holder = state.holder().zip(state.rules());
                        to = holder.and_then(|(peer, rules)| context.mac_of(peer, ip, rules)).unwrap_or(to);
                        (Some(queued.link), probe, Some(Tag::Fence))
                    }
                    other => (other.map(|(_, queued)| queued.link), probe, Some(Tag::Agent)),
                },
                PendingFrame::Check => (self.checks.send_request(ip, context.timers, now), probe, None),
            };
            match pending {
                PendingFrame::Probe => self.apply(ip, Input::ProbeSent),
                PendingFrame::Query => self.apply(ip, Input::QuerySent),
                _ => {}
            }
            if let Some(link) = link {
                self.context.pacer.charge(body.cost(), now);
                self.send(link, Outgoing { to, body, tag });
            }
        }
    }

    /// Echoes and replies skip the pacer. They are few, and must neither wait for announcements nor hold them up.
    fn send(&mut self, link: LinkIndex, Outgoing { to, body, tag }: Outgoing) {
        if let Some(from) = self.context.local.sending_mac(link) {
            let membership = &self.context.membership;
            let node = match body {
                Body::Echo { .. } => membership.with_mac(to).and_then(|peer| membership.peer(peer)?.node_id()),
                _ => tag.and(membership.own_id()),
            };
            self.actions.push_back(Action::Send(link, Frame { from, to, body, tag, node }));
        }
    }
}
