//! TCP connections that stay open across an event, to see which of them survive it.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use extip_lab::{Host, Worker, pause};
use socket2::SockRef;

const COUNT: usize = 10;
/// Room for a few retransmissions.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each sends a byte five times a second. A silent one would outlive a move that is undone.
pub struct Connections {
    streams: Arc<Vec<TcpStream>>,
    _chatter: Worker,
}

pub fn serve_tcp_echo(host: &Host, port: u16) -> Worker {
    let listener = host.enter(|| TcpListener::bind(("0.0.0.0", port))).expect("a free port");
    SockRef::from(&listener).set_read_timeout(Some(Duration::from_millis(200))).expect("a timeout");
    Worker::repeat(move || {
        let Ok((stream, _)) = listener.accept() else { return };
        stream.set_read_timeout(Some(Duration::from_secs(120))).expect("a timeout");
        std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
    })
}

impl Connections {
    pub fn open(client: &Host, to: SocketAddr) -> Self {
        let connect = |_| TcpStream::connect_timeout(&to, Duration::from_secs(10)).expect("a connection");
        let streams: Arc<Vec<_>> = Arc::new(client.enter(|| (0..COUNT).map(connect).collect()));
        let busy = streams.clone();
        let chatter = Worker::repeat(move || {
            busy.iter().for_each(|mut stream| drop(stream.write_all(b".")));
            pause(0.2);
        });
        let connections = Self { streams, _chatter: chatter };
        assert_eq!(connections.percent_broken(), 0.0, "new connections must work");
        connections
    }

    pub fn percent_broken(&self) -> f64 {
        let written: Vec<_> = self.streams.iter().filter(|stream| (&**stream).write_all(b"?").is_ok()).collect();
        let start = Instant::now();
        let echoes = written.into_iter().filter(|stream| {
            let left = PATIENCE.saturating_sub(start.elapsed()).max(Duration::from_millis(1));
            let mut echo = Vec::new();
            let read =
                stream.set_read_timeout(Some(left)).and_then(|()| BufReader::new(*stream).read_until(b'?', &mut echo));
            read.is_ok() && echo.ends_with(b"?")
        });
        100.0 * (COUNT - echoes.count()) as f64 / COUNT as f64
    }
}
