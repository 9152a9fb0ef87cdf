//! Netlink messages of the three kinds for which nfq and the route crates have no types.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

const HEADER: usize = 16;

/// Acts on the calling thread's network namespace, from any thread.
pub fn open(protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?)
}

/// Appends a request to `messages`.
pub fn append(messages: &mut Vec<u8>, kind: i32, flags: i32, parts: &[&[u8]]) {
    let length = HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
    messages.extend((length as u32).to_ne_bytes());
    messages.extend((kind as u16).to_ne_bytes());
    messages.extend(((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes());
    // The sequence number and the port, which nothing here tells apart.
    messages.extend([0; 8]);
    parts.iter().for_each(|part| messages.extend_from_slice(part));
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &attributes.concat())
}

/// Returns the body of the first answer, which the kernel has made by the time that `send` returns.
pub fn ask(socket: &OwnedFd, messages: &[u8]) -> io::Result<Vec<u8>> {
    send(socket.as_raw_fd(), messages, MsgFlags::empty())?;
    let mut answer = [0; 1024];
    let length = recv(socket.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)?;
    let is_error = answer[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
    match i32::from_ne_bytes([answer[HEADER], answer[HEADER + 1], answer[HEADER + 2], answer[HEADER + 3]]) {
        code if is_error && code != 0 => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(answer[HEADER..length.max(HEADER)].to_vec()),
    }
}
