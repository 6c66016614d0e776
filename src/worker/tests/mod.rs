//! `model` and `property` run the ledger against a fake kernel; the others use the real one.

mod kernel_facts;
mod node;
mod on_netlink;
