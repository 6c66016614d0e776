//! A server for webhooks, on the API server's address.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

use crate::{API_ADDRESS, Lab, Value, Worker, eventually_some, run};

pub struct Receiver {
    url: String,
    status: Arc<AtomicU16>,
    requests: Arc<Mutex<Vec<Request>>>,
    _server: Worker,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub head: String,
    pub body: String,
    /// It was answered with success.
    pub accepted: bool,
}

impl Receiver {
    pub fn http() -> Self {
        Self::start(None)
    }

    /// With the API server's certificate, which the lab's `ca.crt` vouches for.
    pub fn https(lab: &Lab) -> Self {
        let certificate = CertificateDer::from_pem_file(lab.path("server.crt")).expect("a certificate");
        let key = PrivateKeyDer::from_pem_file(lab.path("server.key")).expect("its key");
        let provider = CryptoProvider::get_default().expect("the lab's cryptography");
        let tls = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate], key));
        Self::start(Some(Arc::new(tls.expect("a TLS configuration"))))
    }

    fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind((API_ADDRESS, 0)).expect("a free port");
        SockRef::from(&listener).set_read_timeout(Some(Duration::from_millis(100))).expect("a timeout");
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}/hook", listener.local_addr().expect("its address"));

        let (status, requests) = (Arc::new(AtomicU16::new(204)), Arc::new(Mutex::new(Vec::new())));
        let (wanted_status, received) = (status.clone(), requests.clone());
        let server = Worker::repeat(move || {
            let request = listener.accept().and_then(|(stream, _)| {
                stream.set_read_timeout(Some(Duration::from_secs(5)))?;
                let status = wanted_status.load(Ordering::Relaxed);
                let Some(tls) = tls.clone() else { return answer(stream, status) };
                answer(StreamOwned::new(ServerConnection::new(tls).map_err(io::Error::other)?, stream), status)
            });
            received.lock().unwrap().extend(request);
        });
        Self { url, status, requests, _server: server }
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }

    pub fn answer_with(&self, status: u16) {
        self.status.store(status, Ordering::Relaxed);
    }

    /// Every request that `next` has not yet returned, the refused ones too.
    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn find(&self, wanted: impl Fn(&Value) -> bool) -> Option<Request> {
        self.requests().into_iter().find(|request| wanted(&request.json()))
    }

    /// Waits for the next accepted notice about an address or a Service.
    #[track_caller]
    pub fn next(&self, subject: impl ToString) -> Request {
        let subject = subject.to_string();
        eventually_some(&format!("a notice about {subject}"), || {
            let mut requests = self.requests.lock().unwrap();
            let found = requests.iter().position(|request| request.accepted && request.json()["subject"] == subject)?;
            Some(requests.remove(found))
        })
    }

    #[track_caller]
    pub fn assert_nothing_more(&self) {
        let more: Vec<_> = self.requests().into_iter().filter(|request| request.accepted).collect();
        assert!(more.is_empty(), "unexpected notices: {more:#?}");
    }
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect("JSON")
    }

    /// Its event, its previous node and its node, of which the last two may be missing.
    pub fn gist(&self) -> String {
        let json = self.json();
        ["event", "previousNode", "node"].iter().filter_map(|field| json[field].as_str()).collect::<Vec<_>>().join(" ")
    }

    pub fn is_signed_with(&self, secret: &str) -> bool {
        let digest = run(Command::new("openssl").args(["dgst", "-sha256", "-r", "-hmac", secret]), &self.body);
        self.head.to_lowercase().contains(&format!("x-extip-signature: sha256={}\r\n", &digest[..64]))
    }
}

fn answer(stream: impl Read + Write, status: u16) -> io::Result<Request> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while stream.read_line(&mut head)? > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut body)?;
    stream.get_mut().write_all(format!("HTTP/1.1 {status} Answer\r\nConnection: close\r\n\r\n").as_bytes())?;
    Ok(Request { head, body: String::from_utf8(body).map_err(io::Error::other)?, accepted: status < 300 })
}
