//! The states of one address on this node. docs/failover.md has the table of their transitions.

use super::{hold::Hold, owner::Observation};
use crate::{
    model::{Name, frame::Claim},
    placement::{
        context::Context,
        layer2::{Announcer, Probe},
        time::Moment,
    },
};

#[derive(Debug)]
pub enum Ownership {
    /// This node does not hold the address. Another may, or none.
    Standby(Observation),
    /// It asks the link whether the address is free.
    Probing(Observation, Box<Probe>),
    /// It has decided to hold the address, and waits for the kernel.
    Binding { hold: Hold, needed_since: Moment },
    /// The same, for an address that it had bound before: the kernel lost it, or it moves to another link.
    Restoring { hold: Hold, needed_since: Moment },
    /// The kernel refused the address. The worker retries.
    Degraded { hold: Hold, failure: Box<BindFailure> },
    /// The address is bound. With an offer in its `Hold` it is reported as `Offered`, and otherwise as `Held`.
    Active { hold: Hold, announcer: Announcer },
}

#[derive(Debug)]
pub struct BindFailure {
    pub error: Name,
    pub needed_since: Moment,
}

impl Ownership {
    /// Set in the four states in which this node counts as the holder.
    pub fn hold(&self) -> Option<&Hold> {
        match self {
            Ownership::Standby(_) | Ownership::Probing(..) => None,
            Ownership::Binding { hold, .. }
            | Ownership::Restoring { hold, .. }
            | Ownership::Degraded { hold, .. }
            | Ownership::Active { hold, .. } => Some(hold),
        }
    }

    pub fn hold_mut(&mut self) -> Option<&mut Hold> {
        match self {
            Ownership::Standby(_) | Ownership::Probing(..) => None,
            Ownership::Binding { hold, .. }
            | Ownership::Restoring { hold, .. }
            | Ownership::Degraded { hold, .. }
            | Ownership::Active { hold, .. } => Some(hold),
        }
    }

    /// Set in the other two.
    pub fn observation(&self) -> Option<Observation> {
        match self {
            Ownership::Standby(observation) | Ownership::Probing(observation, _) => Some(*observation),
            _ => None,
        }
    }

    pub fn probe(&self) -> Option<&Probe> {
        if let Ownership::Probing(_, probe) = self { Some(probe) } else { None }
    }

    /// The hold of an address that is in the kernel.
    pub fn active(&self) -> Option<&Hold> {
        if let Ownership::Active { hold, .. } = self { Some(hold) } else { None }
    }

    /// What we may say of the address on the link. An address that the kernel refuses is not worth a claim.
    pub fn claim(&self, context: &Context) -> Option<Claim> {
        self.hold().filter(|_| !matches!(self, Ownership::Degraded { .. }))?.claim(context)
    }

    /// Does nothing unless the address is bound. One that is not will be announced when it is.
    pub fn schedule(&mut self, schedule: Announcer) {
        if let Ownership::Active { announcer, .. } = self {
            *announcer = schedule;
        }
    }

    pub fn announcer(&self) -> Announcer {
        if let Ownership::Active { announcer, .. } = self { *announcer } else { Announcer::Idle }
    }
}
