//! The cluster as a command sees it: the agents' own objects, read by the agents' own rules.

#[cfg(test)]
pub mod fixture;
mod live;
mod session;
mod snapshot;
mod standing;

pub use live::Live;
pub use session::{Permission, Session};
pub use snapshot::{ALL_KINDS, ClusterView, heartbeat_age, now};
pub use standing::Contender;
