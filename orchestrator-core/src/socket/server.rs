//! Serves an orchestrator to other processes. Each client has threads of its own, so one that is
//! slow, dead or babbling holds up nobody else.

use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use nix::sys::stat::{Mode, fchmod};

use super::codec::{self, Reply, Request};
use super::{HEARTBEAT, PATIENCE};
use crate::{Answer, Orchestrator};

/// Removes its socket file when dropped.
pub struct Server {
    path: PathBuf,
}

impl Server {
    pub fn start(path: &Path, orchestrator: Arc<dyn Orchestrator>) -> Result<Self> {
        let listener =
            listen_privately(path).with_context(|| format!("cannot listen on {}", path.display()))?;
        thread::spawn(move || {
            for stream in listener.incoming() {
                let orchestrator = Arc::clone(&orchestrator);
                let client = stream
                    .and_then(|stream| thread::Builder::new().spawn(move || serve(&stream, &*orchestrator)));
                if let Err(error) = client {
                    log::warn!("cannot take a client: {error}");
                    // Out of descriptors or threads, which only a leaving client cures.
                    thread::sleep(HEARTBEAT);
                }
            }
        });
        Ok(Self { path: path.to_owned() })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Only this user and root can connect. The socket of a server that has died is replaced.
pub fn listen_privately(path: &Path) -> Result<UnixListener> {
    let address = UnixAddr::new(path).context("a socket's path has at most 107 bytes")?;
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(existing.file_type().is_socket(), "it exists and is not a socket; choose another path");
        match UnixStream::connect(path) {
            Ok(_) => bail!("another server is listening there; stop it or choose another path"),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(error) => bail!(error),
        }
    }
    let socket = socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    // The file takes its mode from the socket, so it is never open to others, even for a moment.
    fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket::bind(socket.as_raw_fd(), &address).map_err(io::Error::from)?;
    socket::listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

fn serve(stream: &UnixStream, orchestrator: &dyn Orchestrator) {
    if let Err(error) = converse(stream, orchestrator) {
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {}
            ErrorKind::WouldBlock => log::warn!("dropped a client that stopped responding"),
            _ => log::warn!("dropped a client: {error}"),
        }
    }
    let _ = stream.shutdown(Shutdown::Both);
}

fn converse(mut stream: &UnixStream, orchestrator: &dyn Orchestrator) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    codec::greet(&mut stream)?;
    stream.set_read_timeout(None)?;
    let seed = orchestrator.seed();
    codec::write(stream, &Reply::Alive { seed })?;

    // Replies go through a queue: the thread that releases events serves every client, and this
    // one must keep reading from a client that is blocked in writing.
    let (replies, queued) = crossbeam_channel::unbounded();
    let writer = stream.try_clone()?;
    thread::Builder::new().spawn(move || {
        let _ = write_replies(&writer, &queued, seed);
        let _ = writer.shutdown(Shutdown::Both);
    })?;

    let (mut reader, mut buffer) = (BufReader::new(stream), Vec::new());
    loop {
        let Request { ticket, event } = codec::read(&mut reader, &mut buffer)?;
        let answer = orchestrator.submit(&event);
        let (replies, held) = (replies.clone(), matches!(answer, Answer::Later(_)));
        answer.then(move |outcome| drop(replies.send(Reply::Answer { ticket, outcome, held })));
    }
}

fn write_replies(stream: &UnixStream, queued: &Receiver<Reply>, seed: u64) -> io::Result<()> {
    let mut writer = BufWriter::new(stream);
    loop {
        match queued.recv_timeout(HEARTBEAT) {
            Ok(reply) => codec::write(&mut writer, &reply)?,
            Err(RecvTimeoutError::Timeout) => codec::write(&mut writer, &Reply::Alive { seed })?,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        if queued.is_empty() {
            writer.flush()?;
        }
    }
}
