//! Which nodes can hold an address, and how well. Agents and `extip explain` share these rules.

use std::net::IpAddr;

use crate::model::{
    endpoints::Health,
    network::{Link, choose_link},
    node::Node,
    report::Profile,
    rules::{Locality, Rules},
    selector::Labels,
    state::{Cause, State},
};

/// A node that runs an agent.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub name: &'a str,
    /// Unset if it has no Node object, or we may not read Nodes.
    pub node: Option<&'a Node>,
    pub profile: &'a Profile,
}

/// Judges members for one address. Two of the rules depend on what the other members are like.
pub struct Judge<'a> {
    address: IpAddr,
    rules: &'a Rules,
    any_on_subnet: bool,
    any_proxy: bool,
}

pub struct Standing<'a> {
    pub link: &'a Link,
    pub merit: Merit,
    /// Why the node would only be a last resort.
    pub restriction: Option<State>,
}

/// Lower is better, field by field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Merit {
    pub endpoint: Health,
    pub willingness: Willingness,
    /// The position among the preferred nodes.
    pub preference: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Willingness {
    Takes,
    Keeps,
    HandsOver,
}

impl<'a> Judge<'a> {
    pub fn new<'m>(address: IpAddr, rules: &'a Rules, mut profiles: impl Iterator<Item = &'m Profile> + Clone) -> Self {
        let on_subnet = |profile: &Profile| {
            choose_link(&profile.links, address, &rules.interfaces)
                .is_some_and(|link| link.subnet_of(address).is_some())
        };
        let any_on_subnet = profiles.clone().any(on_subnet);
        Judge { address, rules, any_on_subnet, any_proxy: profiles.any(|profile| profile.proxy_healthy) }
    }

    /// The error is why the member cannot hold the address at all.
    pub fn assess<'m>(&self, member: Member<'m>) -> Result<Standing<'m>, State> {
        let link =
            choose_link(&member.profile.links, self.address, &self.rules.interfaces).ok_or(State::NoInterface)?;
        if !link.carrier {
            return Err(State::NoCarrier);
        }
        // A routed link has no subnet to be on.
        if self.any_on_subnet && link.mac.is_some() && link.subnet_of(self.address).is_none() {
            return Err(State::OffSubnet);
        }
        let unlabelled = Labels::default();
        let labels = member.node.map_or(&unlabelled, |node| &node.labels);
        if !self.rules.selectors.iter().all(|selector| selector.matches(labels)) {
            return Err(State::NotSelected);
        }
        let endpoint = match &self.rules.locality {
            Locality::Anywhere | Locality::Unknown => Health::Ready,
            Locality::On(nodes) => {
                let found = nodes.binary_search_by(|(node, _)| (**node).cmp(member.name));
                nodes[found.map_err(|_| State::NoLocalEndpoint)?].1
            }
        };
        let no_proxy = (self.any_proxy && !member.profile.proxy_healthy).then_some(State::NoProxy);
        let restriction = member.node.and_then(|node| node.restriction).or(no_proxy);
        let willingness = match restriction {
            None => Willingness::Takes,
            Some(state) if state.hands_over() => Willingness::HandsOver,
            Some(_) => Willingness::Keeps,
        };
        let preference = self.rules.preferred.iter().position(|node| **node == *member.name).unwrap_or(usize::MAX);
        Ok(Standing { link, merit: Merit { endpoint, willingness, preference }, restriction })
    }
}

/// Why a holder of merit `ours` hands over to a node of merit `theirs`, which `extip rebalance` may have `requested`.
///
/// A move resets connections, so a node that is merely ranked higher is no reason.
pub fn reason_to_move(ours: Merit, theirs: Merit, requested: bool) -> Option<Cause> {
    if theirs.endpoint != ours.endpoint {
        (theirs.endpoint < ours.endpoint).then_some(Cause::Endpoints)
    } else if ours.willingness == Willingness::HandsOver && theirs.willingness != Willingness::HandsOver {
        Some(Cause::Drained)
    } else if theirs.willingness == Willingness::Takes && theirs.preference < ours.preference {
        Some(Cause::Preferred)
    } else {
        (requested && theirs.willingness == Willingness::Takes && theirs.preference == ours.preference)
            .then_some(Cause::Rebalanced)
    }
}
