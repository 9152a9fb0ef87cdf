//! Messages between nmz's own processes: one line of JSON each, or open files.

use std::io::{BufRead, BufReader, IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(socket.write_all(&line)?)
}

pub fn receive<T: DeserializeOwned>(socket: &UnixStream) -> Result<T> {
    receive_next(&mut BufReader::new(socket))
}

/// For a message that another may follow at once.
pub fn receive_next<T: DeserializeOwned>(messages: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    messages.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// At most two files.
pub fn send_files<'a>(
    socket: &UnixStream,
    flag: bool,
    files: impl Iterator<Item = BorrowedFd<'a>>,
) -> Result<()> {
    let files = Vec::from_iter(files.map(|file| file.as_raw_fd()));
    let (data, rights) = ([u8::from(flag)], [ControlMessage::ScmRights(&files)]);
    sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&data)], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// There are no files once the other end is closed.
pub fn receive_files(socket: &impl AsRawFd) -> Result<(bool, Vec<OwnedFd>)> {
    let (mut flag, mut space) = ([0], nix::cmsg_space!([RawFd; 2]));
    let data = &mut [IoSliceMut::new(&mut flag)];
    let message = recvmsg::<()>(socket.as_raw_fd(), data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    let Some(ControlMessageOwned::ScmRights(files)) = message.cmsgs()?.next() else {
        return Ok(Default::default());
    };
    // SAFETY: the descriptors are new.
    Ok((flag != [0], files.into_iter().map(|file| unsafe { OwnedFd::from_raw_fd(file) }).collect()))
}
