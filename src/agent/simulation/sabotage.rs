//! Harm that the checks are not told of, to show that each of them can fail.

use std::time::Duration;

use crate::kernel::worker::Order;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sabotage {
    /// The first node sends nothing for one second in ten.
    MuteNode,
    MuteForeignHost,
    IgnoreBinds,
    IgnoreUnbinds,
}

impl Sabotage {
    pub fn drops(self, sender: usize, foreign_host: usize, now: Duration) -> bool {
        match self {
            Sabotage::MuteNode => sender == 0 && now.as_secs() % 10 == 9,
            Sabotage::MuteForeignHost => sender == foreign_host,
            _ => false,
        }
    }

    pub fn ignores(self, order: &Order) -> bool {
        matches!((self, order), (Sabotage::IgnoreBinds, Order::Bind(_)) | (Sabotage::IgnoreUnbinds, Order::Unbind(_)))
    }
}
