//! `--listen`: a small HTTP server that passes probes and scrapes on to whoever knows the answers.

mod routes;

use std::{collections::VecDeque, convert::Infallible, net::SocketAddr, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

const MOST_CONNECTIONS: usize = 32;
const MOST_REQUEST_BYTES: usize = 8_192;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Health,
    Readiness,
    Metrics,
}

/// A request that waits for its answer. Leaving it unanswered fails the probe.
pub struct Question {
    pub topic: Topic,
    reply: oneshot::Sender<Result<String, String>>,
}

impl Question {
    /// Takes the page, or the reason why the probe fails.
    pub fn answer(self, answer: Result<String, String>) {
        // The client may have left.
        let _ = self.reply.send(answer);
    }
}

/// The future serves for ever, and outlasts a busy port. With no address it only waits.
pub fn listen(address: Option<SocketAddr>) -> (mpsc::Receiver<Question>, impl Future<Output = ()> + Send + 'static) {
    let (questions, asked) = mpsc::channel(MOST_CONNECTIONS);
    let server = async move {
        match address {
            Some(address) => accept(bind(address).await, &questions).await,
            None => std::future::pending().await,
        }
    };
    (asked, server)
}

async fn bind(address: SocketAddr) -> TcpListener {
    let mut warned = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                if warned {
                    info!("listening on {address}");
                }
                return listener;
            }
            Err(_) if warned => {}
            Err(error) => {
                warned = true;
                warn!(
                    "cannot listen on {address}: {error}; going on without probes and metrics, and retrying; see --listen"
                );
            }
        }
        sleep(RETRY).await;
    }
}

async fn accept(listener: TcpListener, questions: &mpsc::Sender<Question>) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.retain(|connection| !connection.is_finished());
                // The oldest makes room, so that idle connections cannot keep kubelet's probe out.
                if connections.len() >= MOST_CONNECTIONS
                    && let Some(oldest) = connections.pop_front()
                {
                    oldest.abort();
                }
                connections.push_back(tokio::spawn(converse(stream, questions.clone())));
                tokio::task::yield_now().await;
            }
            Err(error) => {
                debug!("cannot accept a connection: {error}");
                sleep(RETRY / 10).await;
            }
        }
    }
}

async fn converse(stream: TcpStream, questions: mpsc::Sender<Question>) {
    let questions = &questions;
    let respond = service_fn(|request| async move {
        let (head, _) = http::Request::into_parts(request);
        Ok::<_, Infallible>(routes::respond(&head, questions).await)
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(MOST_REQUEST_BYTES).header_read_timeout(None);
    // A client's faults are not worth a log line, which anyone who reaches the port could then cause.
    let _ = timeout(CONNECTION_DEADLINE, server.serve_connection(TokioIo::new(stream), respond)).await;
}
