//! Decides when this node's report and heartbeat go out.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

use super::{background::Background, pipeline::Pipeline};
use crate::{
    cluster::Kind,
    leases::{format, publisher::Publisher},
    model::Name,
};

/// Changes are batched for this long after a report, and longer the larger it is.
const LEAST_GAP: Duration = Duration::from_millis(10);
const GAP_PER_ADDRESS: Duration = Duration::from_micros(50);

pub struct Reporter {
    reports: watch::Sender<String>,
    beats: watch::Sender<Vec<Name>>,
    period: Duration,
    next_report: Instant,
    next_beat: Instant,
    /// The stored report may not be the one that we last wrote.
    pub in_doubt: bool,
}

impl Reporter {
    /// Without a publisher, as in a dry run, nothing is written.
    pub fn start(publisher: Option<Publisher>, period: Duration, background: &mut Background) -> Self {
        let (reports, beats) = (watch::Sender::default(), watch::Sender::default());
        if let Some(publisher) = publisher {
            background.keep("the report", publisher.clone().write_reports(reports.subscribe()));
            background.keep("the heartbeat", publisher.renew(period, beats.subscribe()));
        }
        Reporter { reports, beats, period, next_report: Instant::now(), next_beat: Instant::now(), in_doubt: false }
    }

    /// Returns when to be called again. Peers must not count on an agent that does not yet know the Services.
    pub fn advance(&mut self, pipeline: &mut Pipeline, now: Instant) -> Option<Instant> {
        if !pipeline.is_synced() {
            return None;
        }
        if self.next_beat <= now {
            self.next_beat = now + self.period;
            let departed =
                if pipeline.cluster.has_listed(Kind::Nodes) { pipeline.placement.departed() } else { Vec::new() };
            self.beats.send_replace(departed);
        }
        if self.in_doubt || pipeline.placement.has_news() {
            if now < self.next_report {
                return Some(self.next_report.min(self.next_beat));
            }
            let report = pipeline.placement.report();
            self.next_report = now + LEAST_GAP + GAP_PER_ADDRESS * report.entries().len() as u32;
            self.in_doubt = false;
            self.reports.send_replace(format::encode(&report));
        }
        Some(self.next_beat)
    }
}
