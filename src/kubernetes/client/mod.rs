//! The HTTP client for the API server. Each request has a timeout, and an error that names its cause.

mod api;
mod bypass;
mod collection;
mod config;
mod connection;
mod error;
#[cfg(test)]
pub mod fake;
mod proxy;

pub use api::{Api, PAGE_SIZE, READ_DEADLINE, Versioned, WRITE_DEADLINE, escape, with_query};
pub use collection::Collection;
pub use config::ApiAccess;
pub use error::ApiError;
