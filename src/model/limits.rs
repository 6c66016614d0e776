//! Limits, well above real use, past which input is refused and all else is still served.

pub const ADDRESSES_PER_SERVICE: usize = 256;
pub const ADDRESSES_PER_NODE: usize = 16_384;
pub const RANGES_PER_POOL: usize = 1_024;
