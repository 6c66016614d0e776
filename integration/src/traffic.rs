//! What a client sees: whether addresses answer, and what a steady stream of packets loses.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::libc;
use socket2::{Domain, Protocol, SockRef, Socket, Type};

use crate::recorder::enlarge_buffer;
use crate::wait::{PATIENCE, poll};
use crate::{Host, Worker, eventually_eq, ip, ips};

const INTERVAL: Duration = Duration::from_millis(5);
const READ_TIMEOUT: Duration = Duration::from_millis(50);

/// A packet every 5 ms, counted from the first answer, so the neighbour cache is warm.
pub struct Traffic {
    /// For each packet sent, when its answer came.
    answers: Arc<Mutex<Vec<Option<Instant>>>>,
    sender: Worker,
    _receiver: Worker,
}

#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub sent: usize,
    pub lost: usize,
    /// The longest silence, which includes any that lasted until the end.
    pub longest_gap: Duration,
}

impl Host {
    /// Starts sending echo requests, and returns once they are answered.
    #[track_caller]
    pub fn traffic(&self, to: impl Display) -> Traffic {
        let to = ip(to);
        Traffic::start(self.icmp_socket(to), SocketAddr::new(to, 0))
    }

    /// The same in UDP, for a port that leads to `serve_udp_echo`.
    #[track_caller]
    pub fn udp_traffic(&self, to: impl Display, port: u16) -> Traffic {
        let to = ip(to);
        let any = if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        Traffic::start(self.enter(|| UdpSocket::bind(any)).expect("a socket"), SocketAddr::new(to, port))
    }

    /// Sends back each datagram, in both families.
    pub fn serve_udp_echo(&self, port: u16) -> Worker {
        let socket = self.enter(|| UdpSocket::bind(("::", port))).expect("a free port");
        socket.set_read_timeout(Some(READ_TIMEOUT)).expect("a timeout");
        Worker::repeat(move || {
            let mut buffer = [0; 1500];
            if let Ok((length, from)) = socket.recv_from(&mut buffer) {
                let _ = socket.send_to(&buffer[..length], from);
            }
        })
    }

    /// Whether an address answers an echo, starting from an empty neighbour cache.
    pub fn reaches(&self, address: impl Display) -> bool {
        self.forget_neighbours();
        !self.answering([address], Duration::from_millis(500)).is_empty()
    }

    /// Waits until each address answers, starting from an empty neighbour cache.
    #[track_caller]
    pub fn eventually_reaches(&self, addresses: impl IntoIterator<Item = impl Display>) {
        let mut silent = ips(addresses);
        eventually_eq("the addresses that do not answer", BTreeSet::new(), || {
            self.forget_neighbours();
            silent = &silent - &self.answering(&silent, Duration::from_millis(500));
            silent.clone()
        });
    }

    /// Sends one echo to each address, with the cache as it is, and waits for answers up to `limit`.
    pub fn answering(&self, addresses: impl IntoIterator<Item = impl Display>, limit: Duration) -> BTreeSet<IpAddr> {
        let asked = ips(addresses);
        let sockets = [crate::v4(0), crate::v6(0)].map(|family| self.icmp_socket(family));
        let stream = fastrand::u32(..);
        for address in &asked {
            send(&sockets[usize::from(address.is_ipv6())], SocketAddr::new(*address, 0), stream, 0);
        }
        let mut answered = BTreeSet::new();
        poll(limit, || {
            for socket in &sockets {
                socket.set_nonblocking(true).expect("a socket");
                while let Some((from, answer)) = receive(socket, stream) {
                    answered.extend(answer.and(asked.get(&from)));
                }
            }
            (answered.len() == asked.len()).then_some(())
        });
        answered
    }

    fn icmp_socket(&self, family_of: IpAddr) -> UdpSocket {
        let (domain, protocol) = match family_of {
            IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4),
            IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6),
        };
        let socket = self.enter(|| Socket::new(domain, Type::RAW, Some(protocol))).expect("a raw socket");
        enlarge_buffer(&socket);
        // Packets that wait for a neighbour are charged to the socket.
        socket.set_send_buffer_size(4 << 20).expect("a send buffer");
        socket.into()
    }
}

impl Traffic {
    #[track_caller]
    fn start(socket: UdpSocket, to: SocketAddr) -> Self {
        socket.set_read_timeout(Some(READ_TIMEOUT)).expect("a timeout");
        let stream = fastrand::u32(..);
        let answers = Arc::new(Mutex::new(Vec::new()));

        let (inbound, received) = (socket.try_clone().expect("a second handle"), answers.clone());
        let receiver = Worker::repeat(move || {
            if let Some((_, Some(number))) = receive(&inbound, stream)
                && let Some(answer @ None) = received.lock().unwrap().get_mut(number as usize)
            {
                *answer = Some(Instant::now());
            }
        });
        let (sent, mut number, mut due) = (answers.clone(), 0, Instant::now());
        let sender = Worker::repeat(move || {
            sent.lock().unwrap().push(None);
            send(&socket, to, stream, number);
            number += 1;
            due = (due + INTERVAL).max(Instant::now());
            sleep(due.saturating_duration_since(Instant::now()));
        });

        let traffic = Self { answers, sender, _receiver: receiver };
        traffic.eventually_flows();
        traffic
    }

    /// Waits for the answer to a packet that has not been sent yet.
    #[track_caller]
    pub fn eventually_flows(&self) {
        assert!(self.flows_within(PATIENCE), "after {PATIENCE:?}, the client's packets are still not answered");
    }

    /// Whether a packet that has not been sent yet is answered in time.
    pub fn flows_within(&self, limit: Duration) -> bool {
        let sent = self.answers.lock().unwrap().len();
        poll(limit, || self.answers.lock().unwrap()[sent..].iter().find_map(|answer| *answer)).is_some()
    }

    pub fn stop(self) -> Report {
        drop(self.sender);
        let stopped = Instant::now();
        poll(Duration::from_millis(500), || *self.answers.lock().unwrap().last()?);

        let answers = self.answers.lock().unwrap();
        let counted = &answers[answers.iter().take_while(|answer| answer.is_none()).count()..];
        let mut times: Vec<_> = counted.iter().flatten().copied().collect();
        let lost = counted.len() - times.len();
        times.push(stopped);
        times.sort();
        let longest_gap = times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
        Report { sent: counted.len(), lost, longest_gap }
    }

    #[track_caller]
    pub fn assert_nothing_lost(self) {
        let report = self.stop();
        assert_eq!(report.lost, 0, "packets were lost: {report:?}");
    }
}

/// An echo request, which serves as a UDP payload too. Its last 8 bytes say which it is.
fn send(socket: &UdpSocket, to: SocketAddr, stream: u32, number: u32) {
    let kind = if to.is_ipv4() { 8 } else { 128 };
    let mut packet = [[kind, 0, 0, 0], stream.to_be_bytes(), stream.to_be_bytes(), number.to_be_bytes()].concat();
    let sum: u32 = packet.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    packet[2..4].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
    // A packet that cannot be sent is a packet lost.
    let _ = SockRef::from(socket).send_to_with_flags(&packet, &to.into(), libc::MSG_DONTWAIT);
}

/// The next packet's sender, and its number if it answers one of this stream.
fn receive(socket: &UdpSocket, stream: u32) -> Option<(IpAddr, Option<u32>)> {
    let mut buffer = [0; 128];
    let (length, from) = socket.recv_from(&mut buffer).ok()?;
    // An answer is as long as the request, with or without an IPv4 header; an error quotes it.
    let tail = buffer[..length].last_chunk::<8>().filter(|_| length == 16 || length == 36);
    let number = tail.and_then(|tail| tail.strip_prefix(&stream.to_be_bytes())?.try_into().ok());
    Some((from.ip(), number.map(u32::from_be_bytes)))
}
