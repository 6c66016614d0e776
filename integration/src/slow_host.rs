//! A host that answers ARP late, as one on Wi-Fi does.

use std::collections::VecDeque;
use std::io::Read;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use nix::libc;

use crate::wire::{packet_socket, parse};
use crate::{Host, Payload, Worker};

impl Host {
    /// Replies to each ARP request for these addresses after `delay`. The host's kernel does not have them.
    pub fn answer_arp_late(&self, addresses: &[IpAddr], delay: Duration) -> Worker {
        let mut socket = self.enter(|| packet_socket(libc::ETH_P_ARP as u16));
        socket.set_read_timeout(Some(Duration::from_millis(10))).expect("a timeout");
        let (send, addresses, mac) = (self.frame_sender(), addresses.to_vec(), [2, 0, 0, 0, 0, self.suffix]);
        let mut replies = VecDeque::<(Instant, Vec<u8>)>::new();
        Worker::repeat(move || {
            let mut request = [0; 64];
            if socket.read(&mut request).is_ok()
                && let Some(Payload::ArpRequest { sender, target }) = parse(&request)
                && sender != target
                && addresses.contains(&target)
            {
                let (asker_mac, asker, target) = (&request[22..28], &request[22..32], &request[38..42]);
                let header = [0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 2];
                replies.push_back((Instant::now() + delay, [asker_mac, &mac, &header, &mac, target, asker].concat()));
            }
            while replies.front().is_some_and(|(due, _)| *due <= Instant::now()) {
                replies.pop_front().into_iter().for_each(|(_, reply)| send(&reply));
            }
        })
    }
}
