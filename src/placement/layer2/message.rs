//! Frames to send, and what a received one says about an address.

use std::net::IpAddr;

use crate::model::{
    frame::{Body, Claim, Frame, Tag},
    mac::Mac,
};

/// A frame without its sender, which is the MAC of the link that it leaves on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outgoing {
    pub to: Mac,
    pub body: Body,
    pub tag: Option<Tag>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// An agent says that it holds the address. A query only looks for other holders, and changes no client's cache.
    Claim { address: IpAddr, claim: Claim, is_query: bool },
    /// A kernel or another program replies for the address, or announces it (RFC 5227, 2.1.1; RFC 4862, 5.4.4).
    InUse(IpAddr),
    /// A request has the address as its source, which the target puts in its cache (RFC 5227, 2.4).
    UsedAsSource(IpAddr),
    /// An agent has let the address go, and its holder should announce it again.
    Yielded(IpAddr),
    /// A peer has told our kernel to stop replying for the address.
    Fenced(IpAddr),
    /// An agent asks for `target`, and wants our agent's reply as well as our kernel's.
    AgentRequest { source: Option<IpAddr>, target: IpAddr },
}

impl Message {
    /// RFC 5227 and 4862 also treat another host's probe as a conflict. Here the ranking decides who probes first,
    /// and if two nodes bind anyway their terms settle it.
    pub fn of(frame: Frame) -> Option<Message> {
        match (frame.body, frame.tag) {
            (Body::Echo { .. } | Body::EchoReply, _) => None,
            (Body::Reply { address, .. } | Body::Announcement { address }, Some(Tag::Claim(claim))) => {
                Some(Message::Claim { address, claim, is_query: false })
            }
            (Body::Reply { address, .. } | Body::Announcement { address }, _) => Some(Message::InUse(address)),
            (Body::Request { target, .. }, Some(Tag::Claim(claim))) => {
                Some(Message::Claim { address: target, claim, is_query: true })
            }
            (Body::Request { target, .. }, Some(Tag::Yielded)) => Some(Message::Yielded(target)),
            (Body::Request { target, .. }, Some(Tag::Fence)) => Some(Message::Fenced(target)),
            (Body::Request { source, target }, Some(Tag::Agent)) => Some(Message::AgentRequest { source, target }),
            (Body::Request { source, .. }, None) => source.map(Message::UsedAsSource),
        }
    }
}
