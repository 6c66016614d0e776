//! A library for `LD_PRELOAD`. It gives `IFA_PROTO` a number that no kernel knows, in each request for an address.

use std::ffi::{c_int, c_void};

const RTM_NEWADDR: u16 = 20;
const IFA_PROTO: u16 = 11;
const UNKNOWN: u16 = 1_000;
/// `nlmsghdr` and `ifaddrmsg`.
const HEADERS: usize = 24;

unsafe extern "C" {
    fn sendto(socket: c_int, bytes: *const u8, length: usize, flags: c_int, to: *const c_void, size: u32) -> isize;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn send(socket: c_int, bytes: *const u8, length: usize, flags: c_int) -> isize {
    // SAFETY: as for the function that this one replaces, the caller passes that many bytes.
    let mut message = unsafe { std::slice::from_raw_parts(bytes, length) }.to_vec();
    let half = |message: &[u8], at: usize| Some(u16::from_ne_bytes(*message.get(at..)?.first_chunk()?));
    if message.starts_with(&(length as u32).to_ne_bytes()) && half(&message, 4) == Some(RTM_NEWADDR) {
        let mut at = HEADERS;
        while let Some((size @ 4.., kind)) = half(&message, at).zip(half(&message, at + 2)) {
            if kind == IFA_PROTO {
                message[at + 2..at + 4].copy_from_slice(&UNKNOWN.to_ne_bytes());
            }
            at += usize::from(size).next_multiple_of(4);
        }
    }
    // SAFETY: the copy is as long as the original.
    unsafe { sendto(socket, message.as_ptr(), length, flags, std::ptr::null(), 0) }
}
