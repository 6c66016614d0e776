//! One `--notify-url`: its queue, its stored progress, and its counters.

use http::Uri;
use tracing::{debug, field::display, info, warn};

use super::{
    body::{Draft, draft},
    post::{DeliveryResult, public_part},
    progress::DeliveryProgress,
    queue::NotificationQueue,
    subject::{Scope, WebhookSubject},
};
use crate::{
    observe::{
        holdings::{Holdings, SETTLE},
        schedule::Tick,
        view::ObserverView,
    },
    support::hash::hash_text,
};

const CHECKS_PER_TURN: usize = 32;
/// No more bodies are built in a turn once they list this many ports and endpoints.
const ITEMS_PER_TURN: usize = 1_024;
const BETWEEN_WARNINGS: Tick = 60_000;

pub struct Receiver {
    pub url: Uri,
    /// Names it in the stored progress.
    pub key: String,
    pub queue: NotificationQueue,
    pub progress: DeliveryProgress,
    pub delivered: u64,
    pub failed: u64,
    /// A failure was logged, and no success since.
    failing: bool,
    quiet_until: Tick,
    dropped_when_warned: u64,
}

impl Receiver {
    pub fn new(url: Uri, scope: Scope) -> Self {
        let key = format!("{:08x}", hash_text(&format!("{url} {}", scope == Scope::Services)) as u32);
        let (queue, progress) = Default::default();
        Receiver {
            url,
            key,
            queue,
            progress,
            delivered: 0,
            failed: 0,
            failing: false,
            quiet_until: 0,
            dropped_when_warned: 0,
        }
    }

    /// Takes over what another leader has stored, and forgets what that one has delivered.
    pub fn follow(&mut self, progress: DeliveryProgress, view: &ObserverView, holdings: &Holdings) {
        for (subject, fingerprint) in progress.recent() {
            if self.queue.is_pending(&subject) && subject.fingerprint(view, holdings) == fingerprint {
                self.queue.forget(&subject);
            }
        }
        self.progress = progress;
    }

    /// Each draft must be answered by `finished`.
    pub fn poll(&mut self, view: &ObserverView, holdings: &Holdings, now: Tick) -> Vec<Draft> {
        let mut drafts = Vec::new();
        for _ in 0..CHECKS_PER_TURN {
            let Some((subject, notification)) = self.queue.pop(now) else { break };
            if subject.exists(view, holdings) && subject.services(view).is_empty() {
                // Its last Service has gone, and its release is about to be noted.
                self.queue.wait(subject, now + SETTLE, notification);
            } else if let Some(draft) = draft(view, holdings, &subject, &notification) {
                self.queue.launch(subject, notification);
                drafts.push(draft);
                if drafts.iter().map(Draft::items).sum::<usize>() >= ITEMS_PER_TURN {
                    break;
                }
            }
        }
        drafts
    }

    pub fn finished(&mut self, subject: WebhookSubject, fingerprint: u64, outcome: DeliveryResult, now: Tick) {
        let name = public_part(&self.url);
        let (address, service) = match subject.clone() {
            WebhookSubject::Address(address) => (Some(display(address)), None),
            WebhookSubject::Service(service) => (None, Some(display(service))),
        };
        match outcome {
            DeliveryResult::Delivered => {
                debug!(address, service, "told {name} of {subject}");
                if std::mem::take(&mut self.failing) {
                    info!("{name} takes notices again");
                }
                self.delivered += 1;
                self.progress.delivered(&subject, fingerprint);
                self.queue.delivered(subject);
            }
            DeliveryResult::Overtaken => self.queue.failed(subject, now),
            DeliveryResult::Failed(cause) => {
                self.failed += 1;
                if !self.failing && now >= self.quiet_until {
                    (self.failing, self.quiet_until) = (true, now + BETWEEN_WARNINGS);
                    warn!(address, service, "cannot tell {name} of {subject}: {cause}; retrying");
                } else {
                    debug!(address, service, "cannot tell {name} of {subject}: {cause}");
                }
                self.queue.failed(subject, now);
            }
        }
        if self.queue.dropped > self.dropped_when_warned && now >= self.quiet_until {
            warn!("gave up {} notices for {name}", self.queue.dropped - self.dropped_when_warned);
            (self.dropped_when_warned, self.quiet_until) = (self.queue.dropped, now + BETWEEN_WARNINGS);
        }
    }
}
