//! What leadership and monitoring are started with.

use crate::{cli::AgentFlags, kubernetes::client::Api, model::Name, observe::events::Events};

pub struct Setup<'a> {
    pub api: Api,
    pub namespace: String,
    pub node: Name,
    pub flags: &'a AgentFlags,
    pub events: Events,
}
