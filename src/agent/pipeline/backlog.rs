//! The addresses whose rules are yet to be worked out again, first come first served and each once.

use std::{collections::VecDeque, net::IpAddr};

use crate::support::compact::CompactMap;

#[derive(Default)]
pub struct Backlog {
    order: VecDeque<IpAddr>,
    waiting: CompactMap<IpAddr, Outdated>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outdated {
    Rules,
    RulesAndPorts,
}

impl Backlog {
    pub fn push(&mut self, address: IpAddr, outdated: Outdated) {
        match self.waiting.get(&address) {
            Some(Outdated::RulesAndPorts) => return,
            Some(Outdated::Rules) => {}
            None => self.order.push_back(address),
        }
        self.waiting.insert(address, outdated);
    }

    pub fn pop(&mut self) -> Option<(IpAddr, Outdated)> {
        let address = self.order.pop_front()?;
        if self.order.is_empty() {
            self.order.shrink_to_fit();
        }
        Some((address, self.waiting.remove(&address)?))
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}
