//! The HTTP requests that the observer asks for, and their results.

use http::Uri;

use super::{
    annotations::Patch,
    webhooks::{body::Draft, post::DeliveryResult, progress::AllProgress, subject::WebhookSubject},
};
use crate::{kubernetes::client::ApiError, model::service::ServiceKey};

/// The code that creates jobs limits how many are under way, so the dispatcher needs no queue.
#[derive(Debug)]
pub enum HttpJob {
    Annotate(Patch),
    Post { receiver: usize, url: Uri, draft: Draft },
    Store(AllProgress),
}

#[derive(Debug)]
pub enum HttpJobResult {
    Annotated(ServiceKey, Result<(), ApiError>),
    Posted { receiver: usize, subject: WebhookSubject, fingerprint: u64, outcome: DeliveryResult },
    Stored(bool),
}
