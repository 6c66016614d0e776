//! The last known state of the cluster: a plain store that the watches fill.

mod cluster;
mod pools;
mod table;
mod update;

pub use cluster::Cluster;
pub use update::{Change, Kind, Object, Published, Update};
