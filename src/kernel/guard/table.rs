//! The port guard's table in the kernel.

use std::io;

use super::{
    policy::{Element, ElementEdit},
    rules::{self, TABLE},
};
use crate::kernel::{
    netlink::Readiness,
    nftables::{Damage, Nftables, SetEdit},
};

pub struct GuardTable(Nftables);

impl GuardTable {
    pub fn open() -> io::Result<GuardTable> {
        Nftables::open().map(GuardTable)
    }

    pub fn listen(&mut self) -> io::Result<Readiness> {
        self.0.listen(&[TABLE])
    }

    pub fn damage(&mut self) -> Option<Damage> {
        self.0.damage()
    }

    pub fn install(&mut self) -> io::Result<()> {
        self.0.install(TABLE, rules::define)
    }

    pub fn validate(&mut self) -> io::Result<()> {
        self.0.validate(TABLE, rules::define)
    }

    pub fn remove(&mut self) -> io::Result<()> {
        self.0.remove(TABLE)
    }

    pub fn edit(&mut self, edits: impl Iterator<Item = ElementEdit>) -> io::Result<()> {
        self.0.edit(edits.map(|edit| {
            let (ElementEdit::Add(element) | ElementEdit::Delete(element)) = edit;
            let (set, key) = rules::encode(element);
            SetEdit { add: matches!(edit, ElementEdit::Add(_)), table: TABLE, set: set.into(), key }
        }))
    }

    /// Streams whole sets. An element may come twice.
    pub fn elements(&mut self, sets: &[&str], mut each: impl FnMut(Element)) -> io::Result<()> {
        sets.iter()
            .try_for_each(|set| self.0.keys(TABLE, set, |key| rules::decode(set, key).into_iter().for_each(&mut each)))
    }
}
