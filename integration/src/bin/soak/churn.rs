//! Creates, changes and deletes Services. A write may fail; the checker goes by what the API server shows.

use std::net::IpAddr;

use extip_lab::{Lab, Value, bulk_v4, bulk_v6, json};
use fastrand::Rng;

use crate::services::COLLECTION;

/// One Service in this many is a LoadBalancer.
const BALANCERS: usize = 4;

pub struct Churn {
    services: usize,
    /// Few enough for Services to share some by chance.
    addresses: Vec<IpAddr>,
    rng: Rng,
}

impl Churn {
    pub fn populate(lab: &Lab, services: usize, rng: Rng) -> Self {
        lab.define_pools();
        lab.pool("soak", json!({ "addresses": ["198.51.100.100-198.51.100.250", "2001:db8::8000/121"] }));
        let addresses = [bulk_v4(services * 2), bulk_v6(services as u16 * 2)].concat();
        let mut churn = Churn { services, addresses, rng };
        lab.api().create_all(&Vec::from_iter((0..services).map(|number| churn.service(lab, number))));
        churn
    }

    pub fn step(&mut self, lab: &Lab) {
        let number = self.rng.usize(..self.services);
        let (api, path, fresh) = (lab.api(), format!("{COLLECTION}/s{number}"), self.service(lab, number));
        if self.rng.bool() {
            api.try_request("DELETE", &path, &Value::Null);
        } else {
            let change = json!({
                "metadata": { "labels": { "churn": self.rng.u16(..).to_string() } },
                "spec": { "externalIPs": fresh["spec"]["externalIPs"] },
            });
            if api.try_request("PATCH", &path, &change).is_none_or(|response| response.status != 404) {
                return;
            }
        }
        api.try_request("POST", COLLECTION, &fresh);
    }

    fn service(&mut self, lab: &Lab, number: usize) -> Value {
        let (service, several) = (lab.service(&format!("s{number}")), self.rng.u8(..4) == 0);
        match (number.is_multiple_of(BALANCERS), several) {
            (true, true) => service.load_balancer().dual_stack(),
            (true, false) => service.load_balancer(),
            (false, _) => {
                service.external_ips((0..=u8::from(several)).filter_map(|_| self.rng.choice(&self.addresses)))
            }
        }
        .to_json()
    }
}
