//! How extip tells its own addresses from everyone else's. docs/kernel.md gives the reasons.

/// Our number in `IFA_PROTO`, which kernels before 5.18 drop. Our routes and rules have it as their protocol.
pub const PROTOCOL: u8 = 231;
/// Our number in `IFA_RT_PRIORITY`, which kernels keep since 4.18.
pub const METRIC: u32 = 231_231_231;

/// Which of our two numbers an address has. We write both on every kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    None,
    /// The kernel is older than 5.18. Or it is newer, and another program has replaced this IPv6 address.
    MetricOnly,
    /// extip 0.1 added it. Or the kernel is older than 6.4, and another program has replaced this IPv4 address.
    ProtocolOnly,
    Both,
}

impl Mark {
    /// Another program's replace may leave either number in place, but it always writes its own flags and lifetimes.
    pub fn read(protocol: Option<u8>, metric: Option<u32>, has_our_flags: bool) -> Mark {
        match (has_our_flags && protocol == Some(PROTOCOL), has_our_flags && metric == Some(METRIC)) {
            (false, false) => Mark::None,
            (false, true) => Mark::MetricOnly,
            (true, false) => Mark::ProtocolOnly,
            (true, true) => Mark::Both,
        }
    }
}
