//! The view from the link. The client keeps a warm neighbour cache, and the gateway always starts cold.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use extip_lab::{Host, Lab};

/// Small, because all namespaces of a machine share one limit on neighbours.
const SAMPLE: usize = 24;
const WAIT: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct Pings {
    warm: BTreeSet<IpAddr>,
    /// Asked again until they answer.
    silent_when_cold: BTreeSet<IpAddr>,
    pub sent: usize,
}

impl Pings {
    pub fn new(lab: &Lab) -> Self {
        lab.gateway().ip("route add 198.18.0.0/16 dev eth0");
        Self::default()
    }

    /// Asks a sample of the wanted addresses, and returns who heard nothing from which.
    pub fn silent<'a>(&mut self, lab: &'a Lab, wanted: &[IpAddr]) -> Vec<(IpAddr, &'a Host)> {
        let mut cold = std::mem::take(&mut self.silent_when_cold);
        for sample in [&mut self.warm, &mut cold] {
            sample.retain(|address| wanted.contains(address));
            let missing = SAMPLE.saturating_sub(sample.len());
            sample.extend((0..missing).filter_map(|_| fastrand::choice(wanted)));
        }
        self.sent += self.warm.len() + cold.len();
        lab.gateway().forget_neighbours();
        self.silent_when_cold = &cold - &lab.gateway().answering(&cold, WAIT);
        let silent_when_warm = &self.warm - &lab.client().answering(&self.warm, WAIT);
        let cold = self.silent_when_cold.iter().map(|address| (*address, lab.gateway()));
        cold.chain(silent_when_warm.into_iter().map(|address| (address, lab.client()))).collect()
    }
}
