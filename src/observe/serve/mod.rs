//! `--listen`: a small HTTP server that passes probes and scrapes to the agent.

mod request;
mod routes;
mod server;

pub use request::{AgentRequest, Topic};
pub use server::listen;
