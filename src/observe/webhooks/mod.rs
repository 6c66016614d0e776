//! Webhooks: the notifications that `--notify-url` asks for.

pub(super) mod body;
mod notifier;
pub(super) mod post;
pub mod progress;
mod queue;
mod receiver;
pub(super) mod subject;

pub(super) use notifier::Webhooks;
pub use subject::Scope;
