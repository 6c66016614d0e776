//! An API server for unit tests on a paused clock, which answers each request as the test tells it to.

use std::io;

use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use kube::client::Body;
use tokio::sync::{mpsc, oneshot};

use super::Api;

/// The rest of an answer. Dropping it ends the answer, and an error cuts it.
pub type Rest = mpsc::UnboundedSender<io::Result<Bytes>>;
type Pieces = mpsc::UnboundedReceiver<io::Result<Bytes>>;

pub struct Call {
    pub uri: String,
    head: oneshot::Sender<(u16, Pieces)>,
}

impl Api {
    pub fn fake() -> (Api, mpsc::UnboundedReceiver<Call>) {
        let (sender, calls) = mpsc::unbounded_channel();
        let server = tower::service_fn(move |request: Request<Body>| {
            let (head, answer) = oneshot::channel();
            let _ = sender.send(Call { uri: request.uri().to_string(), head });
            async move {
                let (code, mut pieces) = answer.await.map_err(io::Error::other)?;
                let frames = stream::poll_fn(move |context| pieces.poll_recv(context));
                let body = StreamBody::new(frames.map(|piece| piece.map(Frame::data)));
                Response::builder().status(code).body(body).map_err(io::Error::other)
            }
        });
        (
            Api {
                client: kube::Client::new(server, "default"),
                url: http::Uri::from_static("https://10.96.0.1"),
                bypass: Default::default(),
            },
            calls,
        )
    }
}

impl Call {
    pub fn answer(self, code: u16, beginning: &'static str) -> Rest {
        let (rest, pieces) = mpsc::unbounded_channel();
        rest.send(Ok(beginning.into())).unwrap();
        self.head.send((code, pieces)).unwrap();
        rest
    }
}
