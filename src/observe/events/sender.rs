//! The task that creates Events, one at a time.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tracing::{debug, warn};

use super::{event::ServiceEvent, queue::EventQueue};
use crate::{
    kubernetes::client::{Api, ApiError, Collection},
    model::Name,
    support::backoff::Attempts,
};

pub const PER_SECOND: usize = 25;
/// After an idle period, this much time's worth of Events goes out at once.
const BURST: Duration = Duration::from_secs(2);

struct Intake {
    inbox: mpsc::Receiver<ServiceEvent>,
    queue: EventQueue,
    waiting: Arc<AtomicUsize>,
    overflowing: bool,
}

pub async fn run(api: Api, node: Name, inbox: mpsc::Receiver<ServiceEvent>, waiting: Arc<AtomicUsize>) {
    let mut intake = Intake { inbox, queue: EventQueue::default(), waiting, overflowing: false };
    let mut attempts = Attempts::new(Duration::from_millis(500), Duration::from_secs(10));
    let (mut paid_until, mut warned) = (Instant::now(), false);
    while let Some(mut event) = intake.next().await {
        let outcome = intake.during(create(&api, &node, &event)).await;
        match outcome {
            Ok(()) => attempts.reset(),
            Err(error) if error.code() == Some(409) => {
                // An Event of this name exists from an earlier occurrence, so this one needs a new name.
                if !event.unless_exists {
                    intake.queue.retry(ServiceEvent { identity: fastrand::u64(..), unless_exists: true, ..event });
                }
            }
            Err(error) if is_transient(&error) => {
                debug!(service = %event.service, "cannot create an Event for {}: {error}; retrying", event.service);
                // A request that got no answer may still have succeeded.
                event.unless_exists |= error == ApiError::Silent;
                intake.queue.retry(event);
                intake.during(sleep(attempts.pause())).await;
            }
            Err(error) if warned || is_namespace_gone(&error) => {
                debug!(service = %event.service, "cannot create an Event for {}: {error}", event.service);
            }
            Err(error) => {
                warned = true;
                warn!("cannot create Events: {error}; going on without them");
            }
        }
        paid_until = paid_until.max(Instant::now()) + Duration::from_secs(1) / PER_SECOND as u32;
        if paid_until > Instant::now() + BURST {
            intake.during(sleep_until(paid_until - BURST)).await;
        }
    }
}

impl Intake {
    async fn next(&mut self) -> Option<ServiceEvent> {
        let event = self.queue.pop();
        self.waiting.store(self.queue.len(), Ordering::Relaxed);
        self.overflowing &= event.is_some();
        if event.is_some() { event } else { self.inbox.recv().await }
    }

    /// Keeps taking Events in while `work` runs, so that newer ones replace older ones.
    async fn during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                outcome = &mut work => return outcome,
                Some(event) = self.inbox.recv() => {
                    if !self.queue.push(event) && !std::mem::replace(&mut self.overflowing, true) {
                        warn!("Events come faster than they can be sent; dropping the oldest");
                    }
                    self.waiting.store(self.queue.len(), Ordering::Relaxed);
                }
            }
        }
    }
}

async fn create(api: &Api, node: &str, event: &ServiceEvent) -> Result<(), ApiError> {
    Collection::namespaced(api, event.service.namespace()).create(&event.to_object(node)).await.map(drop)
}

fn is_transient(error: &ApiError) -> bool {
    matches!(error.code(), None | Some(401 | 408 | 429 | 500..))
}

fn is_namespace_gone(error: &ApiError) -> bool {
    error.code() == Some(404) || error.to_string().contains("being terminated")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::service::Service, observe::events::Events};

    #[tokio::test(start_paused = true)]
    async fn after_a_burst_events_go_out_at_a_steady_rate() {
        let (api, mut calls) = Api::fake();
        let (events, sender) = Events::new(api, "n1".into());
        tokio::spawn(sender);
        for topic in 0..300 {
            events.send(ServiceEvent::normal(&Service::default(), "Bound", "on n1").about(&topic.to_string()));
        }

        let (start, mut in_each_second) = (Instant::now(), [0; 10]);
        for _ in 0..300 {
            calls.recv().await.unwrap().answer(201, "{}");
            in_each_second[start.elapsed().as_secs() as usize] += 1;
        }

        assert_eq!(in_each_second, [75, 25, 25, 25, 25, 25, 25, 25, 25, 25]);
    }
}
