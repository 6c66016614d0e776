//! This node's report: what is in it, and how soon a change is written.

use std::{collections::BTreeSet, time::Duration};

use super::{Placement, time::Moment};
use crate::model::{
    Name,
    report::{Entry, Profile, Report, ReportBuilder},
};

/// Changes are gathered for this long after a report, and longer the larger it is.
const LEAST_GAP: Duration = Duration::from_millis(10);
const GAP_PER_ADDRESS: Duration = Duration::from_micros(50);
/// New addresses are gathered for longer, but not for the second after which a peer that missed them would ask.
const ROUTINE_GAP: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    /// A new address is held. Peers have heard it announced, and no traffic waits for the report.
    Routine,
    Pressing,
}

#[derive(Debug)]
pub struct Reporting {
    news: Option<News>,
    next_pressing: Moment,
    next_routine: Moment,
}

impl Reporting {
    pub fn new() -> Self {
        Reporting { news: Some(News::Pressing), next_pressing: Moment::default(), next_routine: Moment::default() }
    }

    pub fn note(&mut self, news: News) {
        self.news = self.news.max(Some(news));
    }

    fn due(&self) -> Option<Moment> {
        self.news.map(|news| if news == News::Routine { self.next_routine } else { self.next_pressing })
    }

    fn written(&mut self, addresses: usize, now: Moment) {
        let gap = LEAST_GAP + GAP_PER_ADDRESS * addresses as u32;
        *self = Reporting { news: None, next_pressing: now + gap, next_routine: now + gap.max(ROUTINE_GAP) };
    }
}

impl Placement {
    /// When `report` should next be written; unset while it would say nothing new.
    pub fn report_due(&self) -> Option<Moment> {
        self.reporting.due()
    }

    pub fn report(&mut self) -> Report {
        let mut builder = ReportBuilder::with_capacity(self.held);
        for (address, slot) in self.slots.iter().filter(|(_, slot)| slot.published) {
            if let Some(status) = &slot.status {
                builder.add(Entry { address, status, term: slot.own_term(), since: slot.since });
            }
        }
        let cut_off = self.profile.links.iter().filter(|link| self.liveness.is_cut_off(link.index));
        let blocked: BTreeSet<Name> =
            self.liveness.echo_blocked().filter_map(|id| Some(self.peers.get(id)?.name.clone())).collect();
        let report = builder.finish(Profile {
            cut_off: cut_off.map(|link| link.name.clone()).collect(),
            echo_blocked: blocked.into_iter().collect(),
            ..self.profile.clone()
        });
        self.reporting.written(report.entries().len(), self.now);
        report
    }
}
