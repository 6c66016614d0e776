//! The thread for everything that talks HTTP, so that decoding a large list never delays a failover.

use anyhow::{Context, anyhow};
use tokio::{
    runtime::{Builder, Handle},
    task::JoinSet,
};

pub struct Background {
    runtime: Handle,
    tasks: JoinSet<&'static str>,
}

impl Background {
    pub fn start() -> anyhow::Result<Self> {
        // Threads start on demand. There must be enough that webhooks' slow name lookups hold up no one else's.
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(64).build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("api".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>())).context("cannot start a thread")?;
        Ok(Background { runtime: handle, tasks: JoinSet::new() })
    }

    /// Starts a task that must run for as long as the agent does.
    pub fn keep(&mut self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let named = async move {
            task.await;
            name
        };
        self.tasks.spawn_on(named, &self.runtime);
    }

    /// For short tasks, whose end is no failure.
    pub fn runtime(&self) -> Handle {
        self.runtime.clone()
    }

    pub async fn run<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> anyhow::Result<T> {
        Ok(self.runtime.spawn(task).await?)
    }

    /// Waits for a task to end, which none should. Cancel-safe.
    pub async fn failure(&mut self) -> anyhow::Error {
        match self.tasks.join_next().await {
            Some(Ok(name)) => anyhow!("the task for {name} ended"),
            Some(Err(error)) => anyhow!("a task died: {error}"),
            None => std::future::pending().await,
        }
    }
}
