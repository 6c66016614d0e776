//! An https server for webhooks, with the API server's address and certificate.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use extip_lab::*;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

const PORT: u16 = 8443;

pub struct Receiver {
    requests: Arc<Mutex<Vec<Request>>>,
    _server: Worker,
}

#[derive(Clone, Debug)]
pub struct Request {
    head: String,
    body: String,
}

impl Receiver {
    pub fn start(lab: &Lab) -> Self {
        let certificate = CertificateDer::from_pem_file(lab.path("server.crt")).expect("a certificate");
        let key = PrivateKeyDer::from_pem_file(lab.path("server.key")).expect("its key");
        let provider = CryptoProvider::get_default().expect("the lab's cryptography");
        let tls = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate], key));
        let tls = Arc::new(tls.expect("a TLS configuration"));
        let listener = TcpListener::bind((API_ADDRESS, PORT)).expect("a free port");
        SockRef::from(&listener).set_read_timeout(Some(Duration::from_millis(100))).expect("a timeout");

        let requests = Arc::new(Mutex::new(Vec::new()));
        let received = requests.clone();
        let server = Worker::repeat(move || {
            let request = listener.accept().and_then(|(stream, _)| answer(stream, tls.clone()));
            received.lock().unwrap().extend(request);
        });
        Self { requests, _server: server }
    }

    pub fn url(&self) -> String {
        format!("https://{API_ADDRESS}:{PORT}/hook")
    }

    pub fn find(&self, wanted: impl Fn(&Value) -> bool) -> Option<Request> {
        let requests = self.requests.lock().unwrap();
        requests.iter().find(|request| wanted(&serde_json::from_str(&request.body).expect("JSON"))).cloned()
    }
}

impl Request {
    pub fn is_signed_with(&self, secret: &str) -> bool {
        let digest = run(Command::new("openssl").args(["dgst", "-sha256", "-r", "-hmac", secret]), &self.body);
        self.head.contains(&digest[..64])
    }
}

fn answer(stream: TcpStream, tls: Arc<ServerConfig>) -> io::Result<Request> {
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut stream = BufReader::new(StreamOwned::new(ServerConnection::new(tls).map_err(io::Error::other)?, stream));
    let mut head = String::new();
    while stream.read_line(&mut head)? > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut body)?;
    stream.get_mut().write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")?;
    Ok(Request { head, body: String::from_utf8(body).map_err(io::Error::other)? })
}
