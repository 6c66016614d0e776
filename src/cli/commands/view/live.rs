//! A view that follows the cluster, for the commands that wait.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    session::Session,
    snapshot::{ClusterView, heartbeat_age},
};
use crate::{
    claims::Claims,
    kubernetes::{
        store::{Change, Kind, Update},
        watch,
    },
    model::Name,
};

/// Changes come in bursts, and each look at the view costs a pass over all addresses.
const GATHERING: Duration = Duration::from_millis(50);
const TICK: Duration = Duration::from_secs(1);
const FIRST_LIST_DEADLINE: Duration = Duration::from_secs(60);

pub struct Live<'a> {
    pub view: ClusterView,
    session: &'a Session,
    updates: mpsc::Receiver<Update>,
    /// When each agent counts as gone, unless it renews its heartbeat.
    expiries: BTreeMap<Name, Instant>,
}

impl<'a> Live<'a> {
    /// Returns once every kind has been listed.
    pub async fn start(session: &'a Session, kinds: &[Kind]) -> anyhow::Result<Self> {
        let (sender, updates) = mpsc::channel(1_024);
        for kind in kinds {
            tokio::spawn(watch::follow(session.api.clone(), session.source(*kind), sender.clone()));
        }
        let view = ClusterView { namespace: session.namespace.clone(), ..ClusterView::default() };
        let mut live = Live { view, session, updates, expiries: BTreeMap::new() };
        let deadline = Instant::now() + FIRST_LIST_DEADLINE;
        while let Some(kind) = kinds.iter().find(|kind| !live.view.cluster.is_settled(**kind)) {
            let update = timeout_at(deadline, live.updates.recv()).await.ok().flatten();
            live.apply(update.with_context(|| format!("cannot list {kind}: the API server does not answer"))?);
        }
        for kind in [Kind::Services, Kind::Leases] {
            if !live.view.cluster.has_listed(kind) {
                bail!("cannot list {kind}; ask for the permissions to list and watch them");
            }
        }
        live.refresh();
        Ok(live)
    }

    /// Waits until the view differs by more than a heartbeat.
    pub async fn changed(&mut self) {
        let mut changed = false;
        while !changed {
            if let Ok(Some(update)) = timeout(TICK, self.updates.recv()).await {
                sleep(GATHERING).await;
                changed = self.apply(update);
                while let Ok(update) = self.updates.try_recv() {
                    changed |= self.apply(update);
                }
            }
            changed = changed || self.has_lost_an_agent().await;
        }
        self.refresh();
    }

    fn apply(&mut self, update: Update) -> bool {
        // A heartbeat that we see change is fresh, whatever the clocks say.
        let seen_to_change = self.view.cluster.has_listed(Kind::Leases);
        let mut matters = false;
        for change in self.view.cluster.apply(update) {
            let Change::Heartbeat(node) = change else {
                matters = true;
                continue;
            };
            let left = self.view.cluster.heartbeats.get(&node).and_then(|heartbeat| {
                heartbeat.timeout.checked_sub(if seen_to_change { Duration::ZERO } else { heartbeat_age(heartbeat) })
            });
            matters |= left.is_some() != self.view.running.contains(&node);
            match left {
                Some(left) => self.expiries.insert(node, Instant::now() + left),
                None => self.expiries.remove(&node),
            };
        }
        matters
    }

    /// While the API server is away no heartbeat arrives, so an agent counts as lost only if the server answers.
    async fn has_lost_an_agent(&mut self) -> bool {
        let now = Instant::now();
        if self.expiries.values().all(|expiry| *expiry > now) {
            return false;
        }
        if let Ok(Ok(_)) = timeout(2 * TICK, self.session.api.client().apiserver_version()).await {
            self.expiries.retain(|_, expiry| *expiry > now);
            return true;
        }
        for (node, expiry) in &mut self.expiries {
            *expiry = Instant::now() + self.view.cluster.heartbeats.get(node).map_or(TICK, |last| last.timeout);
        }
        false
    }

    fn refresh(&mut self) {
        self.view.running = self.expiries.keys().cloned().collect();
        self.view.claims = Claims::of(&self.view.cluster);
    }
}
