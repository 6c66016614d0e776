//! What an address's Services and pool ask of the node that holds it.

use std::net::IpAddr;

use super::{Name, endpoints::Health, selector::Selector};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rules {
    /// The node must match all of these.
    pub selectors: Vec<Selector>,
    /// Best first.
    pub preferred: Vec<Name>,
    /// If any are given, the link must have one of these names.
    pub interfaces: Vec<Name>,
    /// The pool's gateway, which can show that the link works where the node has no route over it.
    pub gateway: Option<IpAddr>,
    pub locality: Locality,
}

impl Rules {
    /// How many comparisons it can take to judge one node.
    pub fn size(&self) -> usize {
        self.selectors.iter().map(Selector::size).sum::<usize>() + self.preferred.len() + self.interfaces.len()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Locality {
    /// Traffic policy `Cluster`.
    #[default]
    Anywhere,
    /// The endpoints or labels that decide it are not known yet: nothing is taken and nothing given up.
    Unknown,
    /// Policy `Local`: the nodes that can serve every Service, sorted, with the worst of their best endpoints.
    On(Vec<(Name, Health)>),
}
