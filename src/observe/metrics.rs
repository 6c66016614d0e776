//! This node's metrics. Counters grow as things happen; all else is read when a scrape asks.

use std::{
    collections::BTreeMap,
    sync::atomic::AtomicU64,
    time::{Duration, Instant},
};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::Histogram,
    },
    registry::Registry,
};

use crate::{
    kubernetes::store::{Kind, Update},
    model::{
        Name,
        state::{Cause, State},
    },
};

const MOVES: [Cause; 7] = [
    Cause::NodeLost,
    Cause::AgentLost,
    Cause::Drained,
    Cause::Endpoints,
    Cause::Preferred,
    Cause::Rebalanced,
    Cause::NotForwarding,
];
const SECONDS: [f64; 13] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 1.0, 3.0, 10.0, 30.0];

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    moves: Family<Labels, Counter>,
    failover: Histogram,
    bind: Histogram,
    conflicts: u64,
    queued: usize,
    retries: u64,
    heard: BTreeMap<Kind, Instant>,
}

/// How things stand at the time of a scrape.
#[derive(Default)]
pub struct Snapshot {
    pub ready: bool,
    pub leads: bool,
    pub addresses: BTreeMap<State, usize>,
    /// Unset while the check has no result, and in a cluster without a service proxy.
    pub forwards: Option<bool>,
    pub peers_alive: usize,
    /// Each pool's name, and its used and free addresses.
    pub pools: Vec<(Name, f64, f64)>,
    pub webhooks: Deliveries,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Deliveries {
    pub delivered: u64,
    pub failed: u64,
    pub dropped: u64,
    pub waiting: usize,
}

impl Default for Metrics {
    fn default() -> Self {
        let moves = Family::<Labels, Counter>::default();
        // A series that appears with its first count hides that count from `increase`.
        for cause in MOVES {
            moves.get_or_create(&label("cause", cause)).inc_by(0);
        }
        let (failover, bind) = (Histogram::new(SECONDS), Histogram::new(SECONDS));
        Metrics { moves, failover, bind, conflicts: 0, queued: 0, retries: 0, heard: BTreeMap::new() }
    }
}

impl Metrics {
    pub fn acquired(&mut self, cause: Cause, waited: Duration) {
        if MOVES.contains(&cause) {
            self.moves.get_or_create(&label("cause", cause)).inc();
        }
        match cause {
            Cause::New => self.bind.observe(waited.as_secs_f64()),
            Cause::NodeLost | Cause::AgentLost => self.failover.observe(waited.as_secs_f64()),
            _ => {}
        }
    }

    pub fn conflict(&mut self) {
        self.conflicts += 1;
    }

    /// Takes the kernel jobs that wait now, and those retried since the start.
    pub fn load(&mut self, queued: usize, retries: u64) {
        (self.queued, self.retries) = (queued, retries);
    }

    pub fn watched(&mut self, update: &Update, now: Instant) {
        match update {
            Update::Heard(kind) | Update::Listing(kind) | Update::Listed(kind) => drop(self.heard.insert(*kind, now)),
            // An optional kind that the cluster lacks is not a stale one.
            Update::Unavailable(kind) if *kind != Kind::Services => drop(self.heard.remove(kind)),
            Update::Object(object) => drop(self.heard.insert(object.kind(), now)),
            _ => {}
        }
    }

    pub fn render(&self, snapshot: &Snapshot, now: Instant) -> String {
        let mut all = Registry::with_prefix("extip");
        let gauge = |value: usize| ConstGauge::new(value as i64);
        let version = [(label("version", env!("CARGO_PKG_VERSION")), 1.0)];
        all.register("build_info", "The running version", gauges(version));
        all.register("ready", "1 if /readyz passes", gauge(snapshot.ready.into()));
        all.register("leader", "1 on the elected agent", gauge(snapshot.leads.into()));

        let count = |state| snapshot.addresses.get(state).copied().unwrap_or_default() as f64;
        let states = State::ALL.iter().map(|state| (label("state", state), count(state)));
        all.register("addresses", "Claimed addresses, by their state on this node", gauges(states));
        if let Some(forwards) = snapshot.forwards {
            all.register("forwarding", "1 if this node forwards Services' traffic", gauge(forwards.into()));
        }
        all.register("moves", "Addresses that this node took from another", self.moves.clone());
        all.register(
            "failover_seconds",
            "Time from finding a holder lost to holding its address",
            self.failover.clone(),
        );
        all.register("bind_seconds", "Time from a new claim to holding the address", self.bind.clone());
        all.register("conflicts", "Times that another machine claimed a held address", counter(self.conflicts));
        all.register("queue_depth", "Kernel jobs that wait", gauge(self.queued));
        all.register("retries", "Kernel jobs that were retried", counter(self.retries));

        let ages = self.heard.iter().map(|(kind, at)| (label("kind", kind), now.duration_since(*at).as_secs_f64()));
        all.register("watch_age_seconds", "Time since the API server last answered on a watch", gauges(ages));
        all.register("peers_alive", "Other nodes that are taken to be alive", gauge(snapshot.peers_alive));
        let pools = snapshot.pools.iter().flat_map(|(pool, used, free)| {
            [("used", *used), ("free", *free)]
                .map(|(state, count)| ([label("pool", pool), label("state", state)].concat(), count))
        });
        all.register("pool_addresses", "Used and free addresses of a pool", gauges(pools));

        let Deliveries { delivered, failed, dropped, waiting } = snapshot.webhooks;
        let webhooks = Family::<Labels, Counter>::default();
        for (result, count) in [("delivered", delivered), ("failed", failed), ("dropped", dropped)] {
            webhooks.get_or_create(&label("result", result)).inc_by(count);
        }
        all.register("webhooks", "Notices delivered, attempts failed, and notices given up", webhooks);
        all.register("webhook_queue_depth", "Notices that wait to be delivered", gauge(waiting));

        let mut page = String::new();
        encode(&mut page, &all).expect("writing to a string cannot fail");
        page
    }
}

/// The encoder writes values as they come, so quotes and line breaks are escaped here.
fn label(name: &'static str, value: impl ToString) -> Labels {
    vec![(name, value.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}

fn counter(count: u64) -> Counter {
    let counter = Counter::default();
    counter.inc_by(count);
    counter
}

fn gauges(values: impl IntoIterator<Item = (Labels, f64)>) -> Family<Labels, Gauge<f64, AtomicU64>> {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    family
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_takeover_is_a_move_and_a_new_address_is_not() {
        let mut metrics = Metrics::default();
        metrics.acquired(Cause::New, Duration::from_millis(60));
        metrics.acquired(Cause::NodeLost, Duration::from_millis(250));
        let page = metrics.render(&Snapshot::default(), Instant::now());
        for line in [
            "extip_moves_total{cause=\"NodeLost\"} 1",
            "extip_moves_total{cause=\"Drained\"} 0",
            "extip_failover_seconds_sum 0.25",
            "extip_bind_seconds_sum 0.06",
        ] {
            assert!(page.lines().any(|found| found == line), "{line} in {page}");
        }
        assert!(!page.contains("\"New\""));
    }

    #[test]
    fn a_name_stays_inside_its_label() {
        let snapshot = Snapshot { pools: vec![("a\"} 1\nb".into(), 2.0, 3.0)], ..Snapshot::default() };
        let page = Metrics::default().render(&snapshot, Instant::now());
        assert!(page.contains("extip_pool_addresses{pool=\"a\\\"} 1\\nb\",state=\"used\"} 2.0\n"), "{page}");
    }

    #[test]
    fn the_manual_names_every_metric() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/monitoring.md")).unwrap();
        let snapshot = Snapshot { pools: vec![("lan".into(), 2.0, 3.0)], forwards: Some(true), ..Snapshot::default() };
        let (mut metrics, now) = (Metrics::default(), Instant::now());
        metrics.watched(&Update::Heard(Kind::Services), now);
        for line in metrics.render(&snapshot, now).lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
            let name = line.replace(" counter", "_total").replace(" gauge", "").replace(" histogram", "");
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}
