//! Puts the nodes that could hold an address in an order that every node arrives at alike.

use std::net::IpAddr;

use super::{
    Placement,
    eligibility::{Judge, Member, Merit},
    peers::PeerId,
};
use crate::{
    model::{
        address::to_number,
        network::{LinkIndex, choose_link},
        rules::Rules,
        state::State,
    },
    support::hash::mix,
};

/// How many nodes watch a holder closely, and share its addresses when it goes.
///
/// They are its neighbours on a ring, so that a node watches about this many however large the cluster is.
pub const STANDBYS: usize = 3;

pub struct Ranking {
    pub own: Result<Own, State>,
    /// The peers that could take the address now, in no order. The holder is not among them.
    pub others: Vec<Candidate>,
    /// The holder's node does not answer on the link.
    pub holder_is_dead: bool,
    /// Peers that would be among `others` if they answered on the link.
    pub unreachable: usize,
}

#[derive(Clone, Copy)]
pub struct Own {
    pub link: LinkIndex,
    pub place: Place,
    pub restriction: Option<State>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub place: Place,
    pub peer: PeerId,
}

/// Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub merit: Merit,
    distance_from_holder: usize,
    /// Rendezvous hashing, which spreads addresses evenly.
    lot: u64,
}

impl Ranking {
    /// How many nodes come before this one.
    pub fn rank(&self, own: Own) -> usize {
        self.others.iter().filter(|other| other.place < own.place).count()
    }
}

impl Placement {
    /// `holder` is the peer that has the address, or had it last.
    pub(super) fn rank(&mut self, address: IpAddr, rules: &Rules, holder: Option<PeerId>, every_node: bool) -> Ranking {
        let profiles = self.peers.iter().map(|(_, peer)| &peer.report.profile);
        let judge = Judge::new(address, rules, [&self.profile].into_iter().chain(profiles));
        let members = self.peers.iter().len() + 1;
        let anchor = holder.and_then(|id| self.peers.get(id)).map(|peer| peer.position);
        let number = to_number(address);
        let seed = mix(mix((number >> 64) as u64) ^ number as u64);
        let place = |merit, position: usize, hash: u64| Place {
            merit,
            distance_from_holder: anchor.map_or(0, |anchor| (position + members - anchor - 1) % members / STANDBYS),
            lot: mix(seed ^ hash),
        };

        let myself = Member {
            name: &self.config.node,
            node: self.nodes.get(&self.config.node).map(|node| &**node),
            profile: &self.profile,
        };
        let own = judge.assess(myself).map(|standing| Own {
            link: standing.link.index,
            place: place(standing.merit, self.peers.own_position, self.peers.own_hash),
            restriction: standing.restriction,
        });
        let own_link = choose_link(&self.profile.links, address, &rules.interfaces);
        let wire = own_link.filter(|link| link.mac.is_some() && link.carrier && !every_node && !self.config.passive);

        let mut ranking = Ranking { own, others: Vec::new(), holder_is_dead: false, unreachable: 0 };
        for (id, peer) in self.peers.iter() {
            let agent_is_gone = self.peers.agent_is_gone(peer);
            if Some(id) == holder {
                let theirs = choose_link(&peer.report.profile.links, address, &rules.interfaces);
                ranking.holder_is_dead = match (wire, theirs) {
                    (Some(ours), Some(theirs)) => self.liveness.is_dead(ours, id, theirs),
                    _ => agent_is_gone,
                };
                continue;
            }
            // A stranger that answers is everyone's problem, so it does not rule a peer out.
            let refuses = |state: State| (State::BindFailed..=State::NotAllowed).contains(&state);
            if agent_is_gone || peer.report.get(address).is_some_and(|entry| refuses(entry.status.state)) {
                continue;
            }
            let Ok(standing) = judge.assess(peer.member()) else { continue };
            if wire.is_some_and(|ours| self.liveness.is_dead(ours, id, standing.link)) {
                ranking.unreachable += 1;
            } else {
                ranking.others.push(Candidate { place: place(standing.merit, peer.position, peer.hash), peer: id });
            }
        }
        ranking
    }
}
