//! The signals that ask a program to stop, caught so that it can end in good order.

use std::{future::poll_fn, task::Poll};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals(Vec<Signal>);

impl Signals {
    /// SIGTERM and SIGINT.
    pub fn new() -> anyhow::Result<Self> {
        Ok(Signals(vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// For a command that must also tidy up when its terminal closes.
    pub fn with_hangup(mut self) -> anyhow::Result<Self> {
        self.0.push(signal(SignalKind::hangup())?);
        Ok(self)
    }

    /// Cancel-safe.
    pub async fn stop(&mut self) {
        poll_fn(|context| {
            let caught = self.0.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
            if caught { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}
