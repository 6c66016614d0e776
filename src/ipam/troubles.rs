//! What we tell a Service's owner. The reasons appear in Events and conditions, and are stable.

use std::net::IpAddr;

use super::sharing::Clash;
use crate::model::{
    address_set::Family,
    balancer::{Grant, Trouble},
    mac::Mac,
    service::ServiceKey,
};

pub fn invalid(fault: &str) -> Trouble {
    trouble("InvalidRequest", fault.to_owned())
}

pub fn no_pool(cause: String) -> Trouble {
    trouble("NoPool", cause)
}

pub fn family(cause: String) -> Trouble {
    trouble("FamilyUnavailable", cause)
}

pub fn exhausted(pools: &str, family: Family) -> Trouble {
    trouble(
        "PoolExhausted",
        format!("{pools} is exhausted: no {} address is free; add addresses, or free one", family.name()),
    )
}

pub fn unavailable(address: IpAddr, cause: &str) -> Trouble {
    trouble("AddressUnavailable", format!("{address} is {cause}; ask for another address"))
}

pub fn external_ip(address: IpAddr, holder: &ServiceKey) -> Trouble {
    trouble("AddressTaken", format!("{address} is taken by {holder}, as an external IP"))
}

pub fn taken(address: IpAddr, holder: &ServiceKey, clash: Clash) -> Trouble {
    let reason = if matches!(clash, Clash::Port(..)) { "PortCollision" } else { "AddressTaken" };
    trouble(reason, format!("{address} is taken by {holder}, and cannot be shared: {clash}"))
}

pub fn sharing_broken(address: IpAddr, holder: &ServiceKey, clash: Clash) -> Trouble {
    trouble(
        "SharingConflict",
        format!("{address} is shared with {holder}, but {clash}; both keep it until one asks for another address"),
    )
}

pub fn left_its_pool(Grant { address, pool, .. }: &Grant, successor: Option<&str>) -> Trouble {
    let now = successor.map(|pool| format!(", now from pool {pool}")).unwrap_or_default();
    trouble("PoolChanged", format!("{address} is no longer in pool {pool}; it is kept and served{now}"))
}

pub fn replaced(address: IpAddr, host: Mac) -> Trouble {
    trouble(
        "AddressReplaced",
        format!(
            "{host} already answers for {address}, so the Service gets another address; put {address} in its pool's exclude"
        ),
    )
}

pub fn foreign(address: Option<IpAddr>) -> Trouble {
    let cause = match address {
        Some(address) => format!("{address}, which is in no AddressPool; add it to one to keep it, or"),
        None => "a host name or a proxy;".to_owned(),
    };
    trouble(
        "ForeignStatus",
        format!("another controller gave this Service {cause} annotate the Service with extip.io/pool to replace it"),
    )
}

pub fn service_lb() -> Trouble {
    let message = "the status lists a node's own address, as k3s's ServiceLB writes it; extip never adopts those. \
                   Start every k3s server with --disable servicelb";
    trouble("ServiceLB", message.to_owned())
}

pub fn contested() -> Trouble {
    let message = "another controller keeps rewriting this Service's status, so extip is backing off; \
                   stop that controller, or keep the two apart with loadBalancerClass and --require-class";
    trouble("StatusContested", message.to_owned())
}

pub fn refused(error: &str) -> Trouble {
    trouble("StatusRefused", format!("the API server refuses to store this Service's status: {error}"))
}

/// Says that a request is unmet, and that nothing was lost.
pub fn keeping(unmet: Trouble, kept: &[Grant]) -> Trouble {
    let kept: Vec<_> = kept.iter().map(|grant| grant.address.to_string()).collect();
    trouble(&unmet.reason, format!("keeping {}: {}", kept.join(", "), unmet.message))
}

/// Joins two causes, under the first one's reason.
pub fn both(first: Trouble, second: &Trouble) -> Trouble {
    trouble(&first.reason, format!("{}; and {}", first.message, second.message))
}

fn trouble(reason: &str, message: String) -> Trouble {
    Trouble { reason: reason.into(), message: message.into() }
}
