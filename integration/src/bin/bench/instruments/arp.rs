//! Asks from the client who has an address. Unlike an echo, this also finds a contender that only answers ARP.

use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use extip_lab::{Lab, Node, pause};
use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

/// Few enough that the asking does not slow those who answer.
const ASKED_AT_ONCE: usize = 25;

pub struct Asker<'a> {
    lab: &'a Lab,
    replies: Socket,
    send: Sender,
}

type Sender = Box<dyn Fn(&[u8])>;

impl<'a> Asker<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let arp = Protocol::from(i32::from((libc::ETH_P_ARP as u16).to_be()));
        let replies = lab.client().enter(|| Socket::new(Domain::PACKET, Type::RAW, Some(arp))).expect("a socket");
        replies.set_read_timeout(Some(Duration::from_millis(5))).expect("a timeout");
        Self { lab, replies, send: Box::new(lab.client().frame_sender()) }
    }

    pub fn holders(&self, address: IpAddr) -> Vec<&'a Node> {
        let replies = self.ask(&[address], Duration::from_millis(100), usize::MAX);
        self.lab.nodes().iter().filter(|node| replies.iter().any(|(_, mac)| *mac == node.mac())).collect()
    }

    /// Asks until all have answered or the time is up, and returns how many have not.
    pub fn count_silent(&self, addresses: &[IpAddr], limit: Duration) -> usize {
        let (mut silent, start) = (addresses.to_vec(), Instant::now());
        fastrand::shuffle(&mut silent);
        while !silent.is_empty() && start.elapsed() < limit {
            let mut asked: Vec<_> = silent.drain(..ASKED_AT_ONCE.min(silent.len())).collect();
            let replies = self.ask(&asked, Duration::from_millis(10), asked.len());
            asked.retain(|address| replies.iter().all(|(answered, _)| answered != address));
            if asked.len() > ASKED_AT_ONCE / 2 {
                pause(0.04);
            }
            silent.extend(asked);
        }
        silent.len()
    }

    /// The replies, each an address and a MAC, until there are `enough` or the time is up.
    fn ask(&self, addresses: &[IpAddr], limit: Duration, enough: usize) -> Vec<(IpAddr, String)> {
        self.discard_earlier_frames();
        let client = self.lab.client();
        let mac: Vec<u8> = client.mac().split(':').filter_map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
        let (header, own) = ([0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1], octets(client.ipv4()));
        let request =
            |address: &IpAddr| [&[0xff; 6][..], &mac, &header, &mac, &own, &[0; 6], &octets(*address)].concat();
        addresses.iter().for_each(|address| (self.send)(&request(address)));

        let (mut replies, mut frame, start) = (Vec::new(), [0; 64], Instant::now());
        while replies.len() < enough && start.elapsed() < limit {
            if (&self.replies).read(&mut frame).is_ok() && frame[21] == 2 && frame[38..42] == own {
                let address = IpAddr::from(Ipv4Addr::new(frame[28], frame[29], frame[30], frame[31]));
                let sender: Vec<_> = frame[22..28].iter().map(|byte| format!("{byte:02x}")).collect();
                replies.extend(addresses.contains(&address).then(|| (address, sender.join(":"))));
            }
        }
        replies
    }

    fn discard_earlier_frames(&self) {
        self.replies.set_nonblocking(true).expect("a socket");
        while (&self.replies).read(&mut [0; 64]).is_ok() {}
        self.replies.set_nonblocking(false).expect("a socket");
    }
}

fn octets(address: IpAddr) -> [u8; 4] {
    let IpAddr::V4(address) = address else { panic!("ARP is for IPv4") };
    address.octets()
}
