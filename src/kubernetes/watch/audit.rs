//! Checks a watch against a list of one item, because a watch can be open and still be wrong.

use std::{fmt, time::Duration};

use tokio::time::sleep;
use tracing::debug;

use crate::kubernetes::client::{Api, ApiError};

const RETRY: Duration = Duration::from_secs(5);

/// A collection at one revision, as a list of one item describes it.
#[derive(Clone, Copy)]
pub struct Audit {
    pub revision: Option<u64>,
    /// The server does not count a list that has a selector.
    pub count: Option<usize>,
}

/// Why a watch cannot be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Revision { ours: u64, theirs: u64 },
    Count { ours: usize, theirs: usize },
    StaleCache,
}

/// Asks until the server answers.
pub async fn audit(api: Api, path: String) -> Audit {
    loop {
        match ask(&api, &path).await {
            Ok(audit) => return audit,
            Err(error) => debug!("cannot check the watch of {path}: {error}"),
        }
        sleep(RETRY).await;
    }
}

async fn ask(api: &Api, path: &str) -> Result<Audit, ApiError> {
    let page = api.first_item(path).await?;
    let listing = page.listing()?;
    let remaining = if listing.metadata.next_page.is_empty() { Some(0) } else { listing.metadata.remaining_item_count };
    let count = remaining.map(|remaining| remaining.saturating_add(listing.items.map_or(0, |items| items.len())));
    Ok(Audit { revision: listing.metadata.resource_version.parse().ok(), count })
}

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mismatch::Revision { ours, theirs } => {
                write!(out, "the API server went back from revision {ours} to {theirs}, as after a restore of etcd")
            }
            Mismatch::StaleCache => {
                out.write_str("the API server sends changes that etcd no longer has; restart the API server")
            }
            Mismatch::Count { ours, theirs } => write!(out, "the API server has {theirs}, and the watch showed {ours}"),
        }
    }
}
