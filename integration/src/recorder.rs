//! Records each address that comes to or leaves a host, however briefly.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc;
use socket2::Socket;

use crate::kernel::{interface_name, messages, open_netlink, parse_address};
use crate::{Address, Host, Worker, ip, ips, pause};

/// Renewals are left out: an event means that the address came or went.
#[derive(Clone, Debug)]
pub struct AddressEvent {
    pub at: Instant,
    pub host: String,
    pub added: bool,
    pub address: Address,
}

pub struct Recorder {
    events: Arc<Mutex<Vec<AddressEvent>>>,
    _listeners: Vec<Worker>,
}

impl Recorder {
    pub fn start<'a>(hosts: impl IntoIterator<Item = &'a Host>) -> Self {
        let events = Arc::default();
        let listeners = hosts.into_iter().map(|host| listen(host.clone(), Arc::clone(&events))).collect();
        Self { events, _listeners: listeners }
    }

    pub fn events(&self) -> Vec<AddressEvent> {
        // Lets the listeners read what the kernel has already sent.
        pause(0.05);
        self.events.lock().unwrap().clone()
    }

    /// The events since the last call, which are then forgotten.
    pub fn take(&self) -> Vec<AddressEvent> {
        std::mem::take(&mut self.events.lock().unwrap())
    }

    /// What happened to one address, as in `["+n1", "+n2", "-n1"]`.
    pub fn history(&self, address: impl Display) -> Vec<String> {
        let wanted = ip(address);
        let events = self.events().into_iter().filter(|event| event.address.ip == wanted);
        events.map(|event| format!("{}{}", if event.added { '+' } else { '-' }, event.host)).collect()
    }

    /// None of these came or went anywhere.
    #[track_caller]
    pub fn assert_untouched(&self, addresses: impl IntoIterator<Item = impl Display>) {
        let watched = ips(addresses);
        self.assert_none(|address| watched.contains(&address.ip));
    }

    /// None of extip's addresses came or went anywhere.
    #[track_caller]
    pub fn assert_nothing_moved(&self) {
        self.assert_none(Address::is_ours);
    }

    #[track_caller]
    fn assert_none(&self, matters: impl Fn(&Address) -> bool) {
        let events = self.events().into_iter().filter(|event| matters(&event.address));
        let changes: Vec<_> =
            events.map(|event| (event.host, if event.added { "added" } else { "removed" }, event.address.ip)).collect();
        assert!(changes.is_empty(), "{} changes: {:?}", changes.len(), &changes[..changes.len().min(20)]);
    }
}

fn listen(host: Host, events: Arc<Mutex<Vec<AddressEvent>>>) -> Worker {
    let groups = (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
    let mut netlink = Socket::from(host.enter(|| open_netlink(groups)));
    netlink.set_read_timeout(Some(Duration::from_millis(100))).expect("a timeout");
    enlarge_buffer(&netlink);
    let mut present: HashSet<_> = host.addresses().iter().map(identity).collect();
    let (mut names, mut buffer) = (HashMap::new(), vec![0; 1 << 15]);

    Worker::repeat(move || {
        let length = match netlink.read(&mut buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
            other => other.expect("every notification, with none lost"),
        };
        let at = Instant::now();
        for message in messages(&buffer[..length]) {
            let name_of = |index| names.entry(index).or_insert_with(|| host.enter(|| interface_name(index))).clone();
            let address = parse_address(message.body, name_of).expect("an address");
            let added = message.kind == libc::RTM_NEWADDR;
            if added && !present.insert(identity(&address)) {
                continue;
            }
            if !added {
                present.remove(&identity(&address));
            }
            events.lock().unwrap().push(AddressEvent { at, host: host.name().to_owned(), added, address });
        }
    })
}

fn identity(address: &Address) -> (IpAddr, u8, String) {
    (address.ip, address.prefix, address.interface.clone())
}

/// Only real root may exceed the machine's limit.
pub(crate) fn enlarge_buffer(socket: &Socket) {
    use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
    const BYTES: usize = 64 << 20;
    if setsockopt(socket, RcvBufForce, &BYTES).is_err() {
        socket.set_recv_buffer_size(BYTES).expect("a receive buffer");
    }
}
