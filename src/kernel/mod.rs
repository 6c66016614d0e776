//! Everything that uses the node's kernel: addresses and routes, nftables, and packet sockets.

pub mod fence;
pub mod guard;
pub mod netlink;
pub mod nftables;
pub mod packet;
pub mod worker;
