//! Plain HTTP between hosts: a backend, and a client.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use socket2::SockRef;

use crate::{Host, Response, Worker, ip};

impl Host {
    /// Answers every request, in both families, with `<this host's name> <the client's address>`.
    pub fn serve_http(&self, port: u16) -> Worker {
        let listener = self.enter(|| TcpListener::bind(("::", port))).expect("a free port");
        SockRef::from(&listener).set_read_timeout(Some(Duration::from_millis(100))).expect("a timeout");
        let name = self.name().to_owned();
        Worker::repeat(move || {
            let Ok((mut stream, client)) = listener.accept() else { return };
            let _ = stream.set_read_timeout(Some(Duration::from_secs(2)));
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let page = format!("{name} {}", client.ip().to_canonical());
            let headers = format!("Connection: close\r\nContent-Length: {}", page.len());
            let _ = stream.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{page}").as_bytes());
        })
    }

    /// `None` if nothing answers within two seconds.
    pub fn http_get(&self, address: impl Display, port: u16, path: &str) -> Option<Response> {
        let url = format!("http://{}{path}", SocketAddr::new(ip(address), port));
        let client = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .timeout_global(Some(Duration::from_secs(2)))
            .build()
            .new_agent();
        self.enter(|| client.get(url).call().and_then(Response::read).ok())
    }

    /// The page at an address, starting from an empty neighbour cache.
    pub fn fetch(&self, address: impl Display, port: u16) -> Option<String> {
        self.forget_neighbours();
        self.http_get(address, port, "/").filter(Response::is_success).map(|response| response.body)
    }
}
