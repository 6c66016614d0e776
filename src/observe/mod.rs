//! Tells the cluster and other systems what happened: Events, annotations, webhooks and metrics.

pub mod events;
pub mod metrics;
pub mod webhooks;
