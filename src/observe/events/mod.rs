//! Kubernetes Events: handed over without waiting, and sent at a bounded rate.

mod event;
mod handle;
mod queue;
mod sender;

pub use event::ServiceEvent;
pub use handle::Events;
pub use sender::PER_SECOND;
