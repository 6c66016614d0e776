//! Limits, well above real use, past which input is refused and all else is still served.

pub const ADDRESSES_PER_SERVICE: usize = 256;
pub const ADDRESSES_PER_NODE: usize = 16_384;
pub const RANGES_PER_POOL: usize = 1_024;
/// A port counts once for each of the Service's addresses, as the port guard has an entry for each pair.
pub const GUARDED_PORTS_PER_SERVICE: usize = 262_144;
pub const TERMS_PER_SELECTOR: usize = 64;
pub const VALUES_PER_SELECTOR: usize = 1_024;
pub const PREFERRED_NODES_PER_SERVICE: usize = 1_024;
