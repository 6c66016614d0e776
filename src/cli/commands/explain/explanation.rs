//! The result of `extip explain`. The fields are the JSON.

use serde::Serialize;

use super::{address::AddressDetails, service::ServiceDetails};

pub const USUAL_DOMAIN: &str = "cluster.local";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// How the subject leads to the rest, if it is not itself among them.
    #[serde(skip)]
    pub preface: Option<String>,
    /// Unset if it could not be read, and the usual one was assumed.
    pub cluster_domain: Option<String>,
    pub addresses: Vec<AddressDetails>,
    pub services: Vec<ServiceDetails>,
}
