//! A machine that reboots has no connections left. The kernel keeps those of killed processes for a
//! minute, and a server without SO_REUSEADDR could not get its port back.
//!
//! Both functions act on the calling thread's network, which must be a private one.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use procfs::net::TcpNetEntries;
use procfs::{FromBufReadSI, current_system_info};

/// A closing connection waits for a packet, and nmz may be holding that.
const PATIENCE: Duration = Duration::from_secs(3);
const FIRST_INTERVAL: Duration = Duration::from_millis(1);

/// From now on, a connection is forgotten as soon as it has closed.
pub fn skip_time_wait() -> io::Result<()> {
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")
}

/// Returns whether the last one has closed in time, which nothing announces. `hang_up` is given the local
/// and the remote end of those that linger.
pub fn await_none(hang_up: impl Fn(SocketAddr, SocketAddr)) -> bool {
    let file = |name: &str| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    let has_some =
        |name| file(name).lines().any(|line| line.starts_with("TCP") && !line.contains(": inuse 0"));
    let plain = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    let (limit, mut interval) = (Instant::now() + PATIENCE, FIRST_INTERVAL);
    while has_some("sockstat") || has_some("sockstat6") {
        if Instant::now() >= limit {
            return false;
        }
        if interval > FIRST_INTERVAL {
            let tables = ["tcp", "tcp6"]
                .map(|name| TcpNetEntries::from_buf_read(file(name).as_bytes(), current_system_info()));
            for connection in tables.into_iter().flatten().flat_map(|table| table.0) {
                hang_up(plain(connection.local_address), plain(connection.remote_address));
            }
        }
        thread::sleep(interval);
        interval += FIRST_INTERVAL;
    }
    true
}
