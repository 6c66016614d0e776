//! Every scenario, in one binary so that it links once. Each module is one topic.

mod api_faults;
mod api_state;
mod binding;
mod command_line;
mod commands;
mod conflicts;
mod continuity;
mod drift;
mod eligibility;
mod events;
mod failover;
mod flood;
mod gateways;
mod limits;
mod links;
mod monitoring;
mod old_kernel;
mod ownership;
mod pools;
mod pools_leader;
mod pools_rivals;
mod port_guard;
mod routing;
mod scale;
mod the_lab;
mod webhooks;
