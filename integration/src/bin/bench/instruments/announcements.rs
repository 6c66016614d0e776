//! Reads moves and arrivals from the announcements on the link, which every contender sends.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use extip_lab::{Frame, Node, Sniffer, within};

/// How often the address was announced by another node than the last one to do so. Updates `holder`.
pub fn count_moves(sniffer: &Sniffer, address: IpAddr, holder: &mut String) -> usize {
    let announcers = sniffer.take().into_iter().filter(|frame| frame.announces() == Some(address));
    announcers.filter(|frame| std::mem::replace(holder, frame.from.clone()) != frame.from).count()
}

/// Waits for the first announcement of an address that is `wanted`.
pub fn first(sniffer: &Sniffer, wanted: impl Fn(IpAddr) -> bool) -> (IpAddr, Instant) {
    let mut found = None;
    within(Duration::from_secs(45), "the address is announced", || {
        let is_wanted = |frame: &Frame| Some((frame.announces().filter(|address| wanted(*address))?, frame.at));
        found = sniffer.take().iter().find_map(is_wanted);
        found.is_some()
    });
    found.expect("an announcement")
}

/// Waits until nodes other than `except` have announced each address; returns when the last one was.
pub fn last(sniffer: &Sniffer, addresses: &[IpAddr], except: &Node) -> Instant {
    let (mut silent, mut at) = (BTreeSet::from_iter(addresses.iter().copied()), Instant::now());
    within(Duration::from_secs(45), "every address is announced", || {
        for frame in sniffer.take().iter().filter(|frame| frame.from != except.name()) {
            if frame.announces().is_some_and(|address| silent.remove(&address)) {
                at = frame.at;
            }
        }
        silent.is_empty()
    });
    at
}
