//! Prints a finding with what led to it: the faults, the kernels' changes and the agents' own words.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

use extip_lab::{AddressEvent, Lab};

use crate::findings::Case;
use crate::situation::Situation;

/// One fault can wrong hundreds of addresses alike.
const SHOWN_OF_A_KIND: usize = 2;
const LINES: usize = 8;

pub struct Evidence {
    pub started: Instant,
    changes: HashMap<IpAddr, VecDeque<AddressEvent>>,
}

impl Evidence {
    pub fn new() -> Self {
        Evidence { started: Instant::now(), changes: HashMap::new() }
    }

    pub fn remember(&mut self, event: AddressEvent) {
        let changes = self.changes.entry(event.address.ip).or_default();
        changes.push_back(event);
        if changes.len() > LINES {
            changes.pop_front();
        }
    }

    pub fn print(&self, lab: &Lab, situation: &Situation, found: &[Case], details: &BTreeMap<Case, String>) {
        for alike in found.chunk_by(|one, other| one.0 == other.0) {
            for case @ (kind, subject) in alike.iter().take(SHOWN_OF_A_KIND) {
                println!(
                    "FINDING {} {kind:?} {subject} (1 of {}) {}",
                    clock(Instant::now()),
                    alike.len(),
                    details[case]
                );
                self.print_subject(lab, subject);
            }
        }
        if !found.is_empty() {
            tail(&situation.history, 2 * LINES).iter().for_each(|(at, what)| println!("  fault {} {what}", clock(*at)));
        }
    }

    fn print_subject(&self, lab: &Lab, subject: &str) {
        let address = subject.parse::<IpAddr>().ok();
        for event in address.and_then(|address| self.changes.get(&address)).into_iter().flatten() {
            println!("  kernel {} {}{}", clock(event.at), if event.added { '+' } else { '-' }, event.host);
        }
        for node in lab.nodes() {
            let lines = match address {
                Some(address) => node.agent().lines_about(address),
                None if subject == node.name() => node.agent().lines_with(&[]),
                None => node.agent().lines_with(&[subject.split(' ').next().unwrap_or(subject)]),
            };
            tail(&lines, LINES).iter().for_each(|line| println!("  {} {line:.300}", node.name()));
        }
    }
}

fn tail<T>(items: &[T], count: usize) -> &[T] {
    &items[items.len().saturating_sub(count)..]
}

/// The time of day in UTC, as in the agents' logs.
fn clock(at: Instant) -> String {
    let time = (SystemTime::now() - at.elapsed()).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let seconds = time.as_secs();
    format!("{:02}:{:02}:{:02}.{:03}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60, time.subsec_millis())
}
