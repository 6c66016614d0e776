//! Sends this node's report and heartbeat when they are due.

use std::time::Duration;

use tokio::sync::watch;

use super::{background::Background, pipeline::Pipeline};
use crate::{
    cluster::Kind,
    leases::{format, publisher::Publisher},
    model::Name,
    placement::Moment,
};

pub struct Reporter {
    reports: watch::Sender<String>,
    beats: watch::Sender<Vec<Name>>,
    period: Duration,
    next_beat: Moment,
}

impl Reporter {
    /// Without a publisher, as in a dry run, nothing is written.
    pub fn start(publisher: Option<Publisher>, period: Duration, background: &mut Background) -> Self {
        let (reports, beats) = (watch::Sender::default(), watch::Sender::default());
        if let Some(publisher) = publisher {
            let (failure, failures) = watch::channel(None);
            background.keep("the report", publisher.clone().write_reports(reports.subscribe(), failure));
            background.keep("the heartbeat", publisher.renew(period, beats.subscribe(), failures));
        }
        Reporter { reports, beats, period, next_beat: Moment::default() }
    }

    /// Returns when to be called again. Peers must not count on an agent that does not yet know the Services.
    pub fn advance(&mut self, pipeline: &mut Pipeline) -> Option<Moment> {
        if !pipeline.is_synced() {
            return None;
        }
        let Pipeline { cluster, placement, now, .. } = pipeline;
        if self.next_beat <= *now {
            self.next_beat = *now + self.period;
            self.beats.send_replace(if cluster.has_listed(Kind::Nodes) { placement.departed() } else { Vec::new() });
        }
        if placement.report_due().is_some_and(|due| due <= *now) {
            self.reports.send_replace(format::encode(&placement.report()));
        }
        placement.report_due().into_iter().chain([self.next_beat]).min()
    }
}
