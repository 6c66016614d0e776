//! Transactions on our nftables table, and notice of other programs' changes to it.

use std::io;

use rtnetlink::{
    packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP},
    sys::protocols::NETLINK_NETFILTER,
};

use super::{
    numbers::{DATA_VALUE, LIST_ELEM, SET_ELEM_KEY, SET_ELEM_LIST_ELEMENTS, SET_ELEM_LIST_SET, TABLE_NAME},
    policy::{Edit, Element},
    rules::{self, INET, SETS, TABLE, about_table},
};
use crate::netlink::{Doorbell, Heard, Request, Socket, attribute, attributes, text};

/// A transaction must fit the socket's default buffer.
const EDITS_PER_TRANSACTION: usize = 1_024;
const DUMP_ATTEMPTS: usize = 10;

/// The sockets stay open: closing one makes the kernel wait for a grace period.
pub struct Table {
    socket: Socket,
    listener: Option<Socket>,
    damage: Option<Damage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Damage {
    /// Notifications were lost, as when kube-proxy rewrites many rules.
    Unknown,
    Changed,
}

impl Table {
    pub fn open() -> io::Result<Table> {
        Ok(Table { socket: Socket::open(NETLINK_NETFILTER)?, listener: None, damage: None })
    }

    pub fn listen(&mut self) -> io::Result<Doorbell> {
        self.listener.insert(Socket::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?).doorbell()
    }

    /// What others have done to the table since the last call.
    pub fn damage(&mut self) -> Option<Damage> {
        self.hear();
        self.damage.take()
    }

    pub fn install(&mut self) -> io::Result<()> {
        let mut batch = begin();
        rules::define(&mut batch);
        self.commit(batch).or_else(|_| {
            // Something under one of our names is of another type, so the table is replaced whole.
            let mut batch = begin();
            define_afresh(&mut batch);
            self.commit(batch)
        })
    }

    /// The kernel checks a transaction that has no end, and then undoes it.
    pub fn rehearse(&mut self) -> io::Result<()> {
        let mut batch = begin();
        define_afresh(&mut batch);
        batch.acknowledged();
        self.socket.execute(batch)
    }

    pub fn remove(&mut self) -> io::Result<()> {
        let mut question = Request::default();
        about_table(&mut question, libc::NFT_MSG_GETTABLE, NLM_F_ACK);
        // A kernel that cannot be asked has no table either.
        if self.socket.execute(question).is_err() {
            return Ok(());
        }
        let mut batch = begin();
        about_table(&mut batch, libc::NFT_MSG_DELTABLE, 0);
        self.commit(batch)
    }

    pub fn edit(&mut self, edits: impl Iterator<Item = Edit>) -> io::Result<()> {
        let mut edits = edits.peekable();
        while edits.peek().is_some() {
            let mut batch = begin();
            for edit in edits.by_ref().take(EDITS_PER_TRANSACTION) {
                let (verb, flags, (set, key)) = match edit {
                    Edit::Add(element) => (libc::NFT_MSG_NEWSETELEM, NLM_F_CREATE, rules::encode(element)),
                    Edit::Delete(element) => (libc::NFT_MSG_DELSETELEM, 0, rules::encode(element)),
                };
                about_table(&mut batch, verb, flags).put_text(SET_ELEM_LIST_SET, set).nest(
                    SET_ELEM_LIST_ELEMENTS,
                    |list| {
                        list.nest(LIST_ELEM, |element| {
                            _ = element.nest(SET_ELEM_KEY, |data| _ = data.put(DATA_VALUE, &key))
                        });
                    },
                );
            }
            self.commit(batch)?;
        }
        Ok(())
    }

    /// Streams the sets. An element may come twice.
    pub fn elements(&mut self, mut each: impl FnMut(Element)) -> io::Result<()> {
        for set in SETS {
            // Any commit on the node interrupts a dump, but only one of ours changes what it shows.
            for _ in 0..DUMP_ATTEMPTS {
                match self.dump(set, &mut each) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    result => {
                        result?;
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    fn dump(&mut self, set: &str, each: &mut impl FnMut(Element)) -> io::Result<()> {
        let mut request = Request::default();
        about_table(&mut request, libc::NFT_MSG_GETSETELEM, NLM_F_DUMP).put_text(SET_ELEM_LIST_SET, set);
        self.socket.query(request, |reply| {
            let list = reply.payload.get(INET.len()..).and_then(|body| attribute(body, SET_ELEM_LIST_ELEMENTS));
            let keys = attributes(list.unwrap_or_default()).filter_map(|(_, element)| attribute(element, SET_ELEM_KEY));
            keys.filter_map(|key| rules::decode(attribute(key, DATA_VALUE)?)).for_each(&mut *each);
        })
    }

    fn commit(&mut self, mut batch: Request) -> io::Result<()> {
        frame(batch.acknowledged(), libc::NFNL_MSG_BATCH_END);
        self.socket.execute(batch)?;
        // Our own notifications would otherwise overrun the listener.
        self.hear();
        Ok(())
    }

    fn hear(&mut self) {
        let Some(listener) = &mut self.listener else { return };
        let heard = listener.drain(|news| {
            let Some((header, body)) = news.payload.split_first_chunk::<4>() else { return };
            let our_table = header[0] == INET[0] && attribute(body, TABLE_NAME).map(text) == Some(TABLE.as_bytes());
            if our_table && news.port != self.socket.port() {
                self.damage = Some(Damage::Changed);
            }
        });
        if !matches!(heard, Ok(Heard::All)) {
            self.damage = self.damage.max(Some(Damage::Unknown));
        }
    }
}

fn define_afresh(batch: &mut Request) {
    about_table(batch, libc::NFT_MSG_NEWTABLE, NLM_F_CREATE);
    about_table(batch, libc::NFT_MSG_DELTABLE, 0);
    rules::define(batch);
}

fn begin() -> Request {
    let mut batch = Request::default();
    frame(&mut batch, libc::NFNL_MSG_BATCH_BEGIN);
    batch
}

fn frame(batch: &mut Request, kind: i32) {
    batch.message(kind as u16, 0, &[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]);
}
