//! Webhooks.

/// What receivers are told about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scope {
    #[default]
    Addresses,
    /// Addresses, and every Service besides.
    Services,
}
