//! The third stage: decides which claimed addresses this node holds.

pub mod eligibility;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Auto,
    OneNode,
    EveryNode,
}
