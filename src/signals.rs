//! SIGTERM and SIGINT, caught so that a long-running program can end in good order.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Signals([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn stop(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
