//! A background thread that runs until it is told to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

/// Repeats a step on its own thread. Dropping it stops the thread.
#[must_use = "it stops when dropped"]
pub struct Worker {
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Each step must end soon, as by a timeout on its socket.
    pub fn repeat(mut step: impl FnMut() + Send + 'static) -> Self {
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let thread = thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) {
                step();
            }
        });
        Self { stopping, thread: Some(thread) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Relaxed);
        let failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!failed || thread::panicking(), "a background thread panicked");
    }
}
