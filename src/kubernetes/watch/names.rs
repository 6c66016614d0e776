//! Shares what repeats from object to object: the names of nodes and ports, and whole lists of ports.

use std::sync::Arc;

use crate::{
    model::{Name, service::Port},
    support::interner::Interner,
};

#[derive(Default)]
pub struct Names {
    names: Interner<str, Name>,
    ports: Interner<[Port]>,
    targets: Interner<[(Name, u16)]>,
}

impl Names {
    pub fn share(&mut self, text: &str) -> Name {
        self.names.intern_ref(text)
    }

    pub fn share_ports(&mut self, ports: &[Port]) -> Arc<[Port]> {
        // No two Services have the same node port.
        if ports.iter().any(|port| port.node_port.is_some()) { ports.into() } else { self.ports.intern_ref(ports) }
    }

    pub fn share_targets(&mut self, targets: &[(Name, u16)]) -> Arc<[(Name, u16)]> {
        self.targets.intern_ref(targets)
    }
}
