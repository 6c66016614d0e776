//! Why a request failed.

use std::{error::Error, fmt};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;

use crate::support::text::{printable, root_cause};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ApiError {
    /// The server answered with an error. For 403 its message names the missing permission.
    Refused { code: u16, message: String },
    /// No answer came in time.
    Silent,
    /// The connection failed, or the answer made no sense.
    Failed(String),
}

impl ApiError {
    pub fn from_answer(code: u16, body: &[u8]) -> Self {
        let status: Status = serde_json::from_slice(body).unwrap_or_default();
        let message = status.message.unwrap_or_else(|| String::from_utf8_lossy(body).trim().to_owned());
        let code = status.code.and_then(|code| code.try_into().ok()).unwrap_or(code);
        ApiError::Refused { code, message: printable(&message) }
    }

    pub fn failed(error: &dyn Error) -> Self {
        ApiError::Failed(root_cause(error))
    }

    pub fn code(&self) -> Option<u16> {
        match self {
            ApiError::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// The server works, but the resource is forbidden or does not exist.
    pub fn is_unavailable(&self) -> bool {
        matches!(self.code(), Some(403 | 404))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => ApiError::Refused { code: status.code, message: printable(&status.message) },
            other => ApiError::failed(&other),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ApiError::Refused { code: 401, .. } => {
                write!(out, "the API server rejects our credentials (401 Unauthorized)")
            }
            ApiError::Refused { code, message } => write!(out, "the API server answers {code}: {message}"),
            ApiError::Silent => write!(out, "the API server does not answer"),
            ApiError::Failed(cause) => write!(out, "the request to the API server failed: {cause}"),
        }
    }
}

impl Error for ApiError {}
