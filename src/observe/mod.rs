//! Tells the cluster and other systems what happened: Events, annotations, webhooks and metrics.

mod annotations;
mod dispatcher;
pub mod events;
mod holdings;
mod job;
pub mod metrics;
mod observer;
mod recorder;
mod schedule;
pub mod serve;
#[cfg(test)]
mod tests;
mod view;
pub mod webhooks;
mod wording;

pub use dispatcher::Dispatcher;
pub use observer::Observer;
pub use view::ObserverView;
