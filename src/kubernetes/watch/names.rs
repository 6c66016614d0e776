//! Shares what repeats from object to object: the names of nodes and ports, and whole lists of ports.

use std::{borrow::Borrow, collections::HashSet, hash::Hash, sync::Arc};

use crate::model::{Name, service::Port};

/// Starting over at this size bounds the memory, and only costs a second copy.
const MOST: usize = 2_048;

#[derive(Default)]
pub struct Names {
    names: HashSet<Name>,
    ports: HashSet<Arc<[Port]>>,
    targets: HashSet<Arc<[(Name, u16)]>>,
}

impl Names {
    pub fn share(&mut self, text: &str) -> Name {
        share(&mut self.names, text)
    }

    pub fn share_ports(&mut self, ports: &[Port]) -> Arc<[Port]> {
        // No two Services have the same node port.
        if ports.iter().any(|port| port.node_port.is_some()) { ports.into() } else { share(&mut self.ports, ports) }
    }

    pub fn share_targets(&mut self, targets: &[(Name, u16)]) -> Arc<[(Name, u16)]> {
        share(&mut self.targets, targets)
    }
}

fn share<'a, T, Shared>(known: &mut HashSet<Shared>, value: &'a T) -> Shared
where
    T: Hash + Eq + ?Sized,
    Shared: Borrow<T> + From<&'a T> + Hash + Eq + Clone,
{
    if let Some(shared) = known.get(value) {
        return shared.clone();
    }
    if known.len() >= MOST {
        known.clear();
    }
    let shared = Shared::from(value);
    known.insert(shared.clone());
    shared
}
