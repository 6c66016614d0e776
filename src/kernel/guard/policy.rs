//! What the table's sets should hold, and the edits that get them there. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use crate::{
    model::service::GuardPort,
    support::{compact::CompactMap, interner::Interner},
};

pub type Port = GuardPort;

/// Sorted. A thin pointer, because there is one for each address.
type Ports = Arc<Box<[Port]>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Guarded(IpAddr),
    Open(IpAddr, Port),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElementEdit {
    Add(Element),
    Delete(Element),
}

#[derive(Default)]
pub struct Policy {
    guarded: CompactMap<IpAddr, Ports>,
    own: BTreeSet<IpAddr>,
    /// For each address that has changed, what the kernel still has.
    in_kernel: BTreeMap<IpAddr, Option<Ports>>,
    lists: Interner<Box<[Port]>>,
}

impl Policy {
    pub fn set(&mut self, address: IpAddr, open: Option<&[Port]>) {
        self.touch(address);
        let ports = open.map(|open| self.share(open.to_vec()));
        match ports {
            Some(ports) => self.guarded.insert(address, ports),
            None => self.guarded.remove(&address),
        };
    }

    pub fn exempt(&mut self, own: BTreeSet<IpAddr>) {
        let changed: Vec<IpAddr> = self.own.symmetric_difference(&own).copied().collect();
        changed.into_iter().for_each(|address| self.touch(address));
        self.own = own;
    }

    /// Takes in an element that an earlier agent left. The guarded addresses must come first.
    pub fn adopt(&mut self, element: Element, bound: impl Fn(IpAddr) -> bool) {
        let (address, ports) = match element {
            Element::Guarded(address) => (address, bound(address).then(Vec::new)),
            Element::Open(address, port) => {
                (address, self.guarded.get(&address).map(|old| [old, &[port][..]].concat()))
            }
        };
        if let Some(ports) = ports {
            let ports = self.share(ports);
            self.guarded.insert(address, ports);
        }
    }

    pub fn includes(&self, element: Element) -> bool {
        match element {
            Element::Guarded(address) => self.effective(address).is_some(),
            Element::Open(address, port) => {
                self.effective(address).is_some_and(|open| open.binary_search(&port).is_ok())
            }
        }
    }

    /// An address's ports come before the address, so that no part of the list blocks a Service.
    pub fn elements(&self) -> impl Iterator<Item = Element> {
        self.guarded.iter().filter(|(address, _)| !self.own.contains(address)).flat_map(|(address, open)| {
            open.iter().map(move |port| Element::Open(address, *port)).chain([Element::Guarded(address)])
        })
    }

    pub fn has_edits(&self) -> bool {
        !self.in_kernel.is_empty()
    }

    /// In an order that never blocks a Service's port, wherever the list is cut.
    pub fn take_edits(&mut self) -> impl Iterator<Item = ElementEdit> {
        let changed = std::mem::take(&mut self.in_kernel);
        changed.into_iter().flat_map(|(address, before)| {
            let (before, after) = (before.as_ref(), self.effective(address));
            let mut edits =
                Vec::from_iter(only_in(after, before).map(|port| ElementEdit::Add(Element::Open(address, port))));
            match (before, after) {
                (None, Some(_)) => edits.push(ElementEdit::Add(Element::Guarded(address))),
                (Some(_), None) => edits.push(ElementEdit::Delete(Element::Guarded(address))),
                _ => {}
            }
            edits.extend(only_in(before, after).map(|port| ElementEdit::Delete(Element::Open(address, port))));
            edits
        })
    }

    pub fn forget_edits(&mut self) {
        self.in_kernel.clear();
    }

    fn effective(&self, address: IpAddr) -> Option<&Ports> {
        self.guarded.get(&address).filter(|_| !self.own.contains(&address))
    }

    fn touch(&mut self, address: IpAddr) {
        let current = self.effective(address).cloned();
        self.in_kernel.entry(address).or_insert(current);
    }

    /// Most Services have one of a few lists of ports.
    fn share(&mut self, mut ports: Vec<Port>) -> Ports {
        ports.sort_unstable();
        ports.dedup();
        self.lists.intern(ports.into_boxed_slice())
    }
}

fn only_in<'a>(these: Option<&'a Ports>, those: Option<&'a Ports>) -> impl Iterator<Item = Port> {
    let ports = these.into_iter().flat_map(|ports| ports.iter().copied());
    ports.filter(move |port| those.is_none_or(|those| those.binary_search(port).is_err()))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;
    use crate::{
        model::service::{Access, Protocol},
        support::generated,
    };

    #[derive(Clone, Debug)]
    enum PolicyChange {
        Set(IpAddr, Option<Vec<Port>>),
        Exempt(Option<IpAddr>),
    }

    fn change() -> impl Strategy<Value = PolicyChange> {
        let address = || (0..4_u8).prop_map(|host| IpAddr::from([198, 51, 100, host]));
        let ports = vec((0..3_u16).prop_map(|port| (Protocol::Tcp, port, Access::Open)), 0..4);
        prop_oneof![
            3 => (address(), option::of(ports)).prop_map(|(address, ports)| PolicyChange::Set(address, ports)),
            1 => option::of(address()).prop_map(PolicyChange::Exempt),
        ]
    }

    proptest! {
        #![proptest_config(generated::cases(200))]

        #[test]
        fn edits_lead_to_the_wanted_sets_and_never_block_a_wanted_port_on_the_way(
            commits in vec(vec(change(), 0..4), 0..60),
        ) {
            check_edits(commits);
        }
    }

    fn check_edits(commits: Vec<Vec<PolicyChange>>) {
        let (mut policy, mut kernel) = (Policy::default(), BTreeSet::new());
        let (mut wanted, mut own) = (BTreeMap::new(), BTreeSet::new());
        for changes in commits {
            for change in changes {
                match change {
                    PolicyChange::Set(address, ports) => {
                        policy.set(address, ports.as_deref());
                        wanted.insert(address, ports);
                    }
                    PolicyChange::Exempt(address) => {
                        own = BTreeSet::from_iter(address);
                        policy.exempt(own.clone());
                    }
                }
            }
            let mut expected = BTreeSet::new();
            for (&address, ports) in wanted.iter().filter(|(address, _)| !own.contains(address)) {
                expected.extend(ports.iter().flatten().map(|port| Element::Open(address, *port)));
                expected.extend(ports.as_ref().map(|_| Element::Guarded(address)));
            }
            for edit in policy.take_edits() {
                // The kernel fails a whole transaction that deletes what is not there.
                match edit {
                    ElementEdit::Add(element) => assert!(kernel.insert(element)),
                    ElementEdit::Delete(element) => assert!(kernel.remove(&element)),
                }
                if let ElementEdit::Add(Element::Guarded(address)) = edit {
                    let mut lacking = expected.difference(&kernel);
                    assert!(!lacking.any(|open| matches!(open, Element::Open(of, _) if *of == address)));
                }
            }
            assert_eq!(kernel, expected);
            assert_eq!(BTreeSet::from_iter(policy.elements()), expected);
        }
    }
}
