//! The one program in the end-to-end tests' pods: their sandbox, or with `serve` their web server.

use std::io::{BufRead, BufReader, Result, Write, copy};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::{env, thread};

const HTTP_PORT: u16 = 8080;
const ECHO_PORT: u16 = 7000;

fn main() -> Result<()> {
    if env::args().nth(1).as_deref() != Some("serve") {
        loop {
            thread::park();
        }
    }
    let datagrams = UdpSocket::bind(("::", ECHO_PORT))?;
    thread::spawn(move || echo_datagrams(&datagrams));
    let streams = TcpListener::bind(("::", ECHO_PORT))?;
    thread::spawn(move || accept(&streams, |stream| copy(&mut &*stream, &mut &*stream).map(drop)));
    accept(&TcpListener::bind(("::", HTTP_PORT))?, send_page);
    Ok(())
}

fn accept(listener: &TcpListener, answer: fn(&TcpStream) -> Result<()>) {
    for stream in listener.incoming().flatten() {
        thread::spawn(move || answer(&stream));
    }
}

/// The page is `<this pod's name> <the client's address>`.
fn send_page(mut stream: &TcpStream) -> Result<()> {
    BufReader::new(stream).lines().map_while(Result::ok).find(String::is_empty);
    let page = format!("{} {}", env::var("HOSTNAME").unwrap_or_default(), stream.peer_addr()?.ip().to_canonical());
    let response = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{page}", page.len());
    stream.write_all(response.as_bytes())
}

fn echo_datagrams(socket: &UdpSocket) {
    let mut buffer = [0; 1500];
    while let Ok((length, from)) = socket.recv_from(&mut buffer) {
        let _ = socket.send_to(&buffer[..length], from);
    }
}
