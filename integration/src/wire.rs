//! The frames that hosts send on the served links: hearing them, and sending one by hand.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::socket::{LinkAddr, MsgFlags, recvfrom, sendto};
use socket2::{Domain, Protocol, Socket, Type};

use crate::kernel::{interface_name, parse_ip};
use crate::network::MANAGEMENT;
use crate::recorder::enlarge_buffer;
use crate::{Host, Worker, ip};

#[derive(Clone, Debug)]
pub struct Frame {
    pub at: Instant,
    /// The name of the host that sent it.
    pub from: String,
    pub payload: Payload,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    ArpRequest { sender: IpAddr, target: IpAddr },
    ArpReply { sender: IpAddr, target: IpAddr },
    Solicitation { target: IpAddr },
    Advertisement { target: IpAddr, solicited: bool, overrides: bool },
    EchoRequest { to: IpAddr },
    EchoReply { to: IpAddr },
    Other,
}

/// Hears each frame once, as it enters the switch, before any fault drops it.
pub struct Sniffer {
    frames: Arc<Mutex<Vec<Frame>>>,
    _listener: Worker,
}

impl Frame {
    /// The address that it claims unasked: a gratuitous ARP, or an overriding advertisement.
    pub fn announces(&self) -> Option<IpAddr> {
        match self.payload {
            Payload::ArpRequest { sender, target } | Payload::ArpReply { sender, target } => {
                (sender == target).then_some(sender)
            }
            Payload::Advertisement { target, solicited: false, overrides: true } => Some(target),
            _ => None,
        }
    }

    pub fn is_arp_or_ndp(&self) -> bool {
        !matches!(self.payload, Payload::EchoRequest { .. } | Payload::EchoReply { .. } | Payload::Other)
    }
}

impl Sniffer {
    pub(crate) fn start() -> Self {
        let socket = packet_socket(libc::ETH_P_ALL as u16);
        socket.set_read_timeout(Some(Duration::from_millis(100))).expect("a timeout");
        enlarge_buffer(&socket);
        let frames = Arc::new(Mutex::new(Vec::new()));
        let (heard, mut ports, mut buffer) = (frames.clone(), HashMap::new(), [0; 2048]);
        let listener = Worker::repeat(move || {
            let Ok((length, Some(link))) = recvfrom::<LinkAddr>(socket.as_raw_fd(), &mut buffer) else {
                return;
            };
            let port = ports.entry(link.ifindex()).or_insert_with(|| interface_name(link.ifindex() as u32));
            if link.pkttype() != libc::PACKET_OUTGOING
                && let Some((host, interface)) = port.split_once('-')
                && interface != MANAGEMENT.interface
            {
                let bytes = buffer[..length].to_vec();
                let payload = parse(&bytes).unwrap_or(Payload::Other);
                heard.lock().unwrap().push(Frame { at: Instant::now(), from: host.to_owned(), payload, bytes });
            }
        });
        Self { frames, _listener: listener }
    }

    pub fn frames(&self) -> Vec<Frame> {
        self.frames.lock().unwrap().clone()
    }

    /// The frames heard since the last call, which are then forgotten.
    pub fn take(&self) -> Vec<Frame> {
        std::mem::take(&mut self.frames.lock().unwrap())
    }

    /// Who announced an address: a name for each frame, in order.
    pub fn announcers(&self, address: impl Display) -> Vec<String> {
        let wanted = Some(ip(address));
        let frames = self.frames.lock().unwrap();
        frames.iter().filter(|frame| frame.announces() == wanted).map(|frame| frame.from.clone()).collect()
    }
}

impl Host {
    /// Sends whole Ethernet frames from `eth0`.
    pub fn send_frames(&self, frames: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        let send = self.frame_sender();
        frames.into_iter().for_each(|frame| send(frame.as_ref()));
    }

    /// For an instrument that sends again and again: closing a packet socket takes ten milliseconds or more.
    pub fn frame_sender(&self) -> impl Fn(&[u8]) + use<> {
        let (socket, link) = self.enter(|| {
            let interfaces = nix::ifaddrs::getifaddrs().expect("the interfaces");
            let mut served = interfaces.filter(|entry| entry.interface_name == "eth0");
            (packet_socket(0), served.find_map(|entry| entry.address?.as_link_addr().copied()).expect("eth0"))
        });
        move |frame| _ = sendto(socket.as_raw_fd(), frame, &link, MsgFlags::empty()).expect("to send a frame")
    }

    /// Claims an IPv4 address with one gratuitous ARP, without holding it.
    pub fn announce(&self, address: impl Display) {
        let IpAddr::V4(address) = ip(address) else { panic!("ARP is for IPv4") };
        let (mac, address) = ([2, 0, 0, 0, 0, self.suffix], address.octets());
        let request = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1];
        self.send_frames([[&[0xff; 6][..], &mac, &request, &mac, &address, &[0; 6], &address].concat()]);
    }
}

pub(crate) fn packet_socket(ether_type: u16) -> Socket {
    let protocol = Protocol::from(i32::from(ether_type.to_be()));
    Socket::new(Domain::PACKET, Type::RAW, Some(protocol)).expect("a packet socket")
}

pub(crate) fn parse(frame: &[u8]) -> Option<Payload> {
    let packet = frame.get(14..)?;
    let address = |at: usize, length: usize| parse_ip(packet.get(at..at + length)?);
    Some(match (&frame[12..14], packet.get(6..10)?) {
        ([0x08, 0x06], [0, 1, ..]) => Payload::ArpRequest { sender: address(14, 4)?, target: address(24, 4)? },
        ([0x08, 0x06], [0, 2, ..]) => Payload::ArpReply { sender: address(14, 4)?, target: address(24, 4)? },
        ([0x08, 0x00], [.., 1]) => match packet.get(20)? {
            8 => Payload::EchoRequest { to: address(16, 4)? },
            0 => Payload::EchoReply { to: address(16, 4)? },
            _ => Payload::Other,
        },
        ([0x86, 0xdd], [58, ..]) => match packet.get(40)? {
            128 => Payload::EchoRequest { to: address(24, 16)? },
            129 => Payload::EchoReply { to: address(24, 16)? },
            135 => Payload::Solicitation { target: address(48, 16)? },
            136 => Payload::Advertisement {
                target: address(48, 16)?,
                solicited: packet[44] & 0x40 != 0,
                overrides: packet[44] & 0x20 != 0,
            },
            _ => Payload::Other,
        },
        _ => Payload::Other,
    })
}
