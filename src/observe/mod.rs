//! Tells the cluster and other systems what happened: Events, annotations, webhooks and metrics.

mod agenda;
mod annotations;
mod chronicle;
mod courier;
pub mod events;
mod holdings;
pub mod metrics;
mod observer;
pub mod serve;
#[cfg(test)]
mod tests;
mod view;
pub mod webhooks;
mod wording;

pub use courier::Courier;
pub use observer::Observer;
pub use view::View;
