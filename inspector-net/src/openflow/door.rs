//! Makes connections: takes those of bridges, or calls a bridge's management socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use orchestrator_core::listen_privately;

use super::Address;

const BETWEEN_CALLS: Duration = Duration::from_secs(1);

pub enum Door {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
    Management { path: PathBuf, first_call: Option<OwnedFd>, called: Instant },
}

/// A socket that does not block, and a name for its other end.
pub struct Peer {
    pub socket: OwnedFd,
    pub name: String,
    /// Whether it called, because nmz has been set as its controller.
    pub is_client: bool,
}

impl Door {
    /// Also returns the address with the port that the kernel chose for port 0.
    pub fn open(address: &Address) -> Result<(Self, Address)> {
        let refused = || format!("cannot listen on {address}");
        let door = match address {
            Address::Tcp(address) => {
                let listener = TcpListener::bind(address).with_context(refused)?;
                listener.set_nonblocking(true)?;
                let bound = Address::Tcp(listener.local_addr()?);
                return Ok((Self::Tcp(listener), bound));
            }
            Address::Unix(path) => {
                let listener = listen_privately(path).with_context(refused)?;
                listener.set_nonblocking(true)?;
                Self::Unix(listener, path.clone())
            }
            Address::Management(path) => {
                let socket =
                    call(path).with_context(|| format!("no bridge answers at {}", path.display()))?;
                Self::Management { path: path.clone(), first_call: Some(socket), called: Instant::now() }
            }
        };
        Ok((door, address.clone()))
    }

    pub fn listener(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Tcp(listener) => Some(listener.as_fd()),
            Self::Unix(listener, _) => Some(listener.as_fd()),
            Self::Management { .. } => None,
        }
    }

    /// Fails with `WouldBlock` if there is none for now.
    pub fn next_peer(&mut self, has_peers: bool) -> io::Result<Peer> {
        match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept()?;
                stream.set_nodelay(true).and(stream.set_nonblocking(true))?;
                Ok(Peer { socket: stream.into(), name: address.ip().to_string(), is_client: true })
            }
            Self::Unix(listener, path) => {
                let stream = listener.accept()?.0;
                stream.set_nonblocking(true)?;
                Ok(Peer { socket: stream.into(), name: path.display().to_string(), is_client: true })
            }
            Self::Management { path, first_call, called } => {
                let socket = first_call.take().or_else(|| {
                    let is_due = !has_peers && called.elapsed() >= BETWEEN_CALLS;
                    is_due.then(|| *called = Instant::now()).and_then(|()| call(path).ok())
                });
                let socket = socket.ok_or(ErrorKind::WouldBlock)?;
                Ok(Peer { socket, name: path.display().to_string(), is_client: false })
            }
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self {
            let _ = fs::remove_file(path);
        }
    }
}

fn call(path: &Path) -> io::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(socket)
}
