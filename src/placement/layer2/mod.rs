//! The layer 2 protocol: probing for an address, announcing it, defending it, and pacing all of that.
//!
//! It follows RFC 5227 for IPv4, and RFC 4861 and 4862 for IPv6, with much shorter timers. Each file says where it
//! departs from them. What a frame looks like in bytes is not known here.

mod announce;
mod check;
mod message;
mod pacer;
mod probe;

pub use announce::{Announcement, Announcer, Defence};
pub use check::AddressChecks;
pub use message::{Message, Outgoing};
pub use pacer::{Pacer, PendingFrame, Priority, Queued};
pub use probe::{Probe, ProbeKind, Progress};
