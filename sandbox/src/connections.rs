//! A machine that reboots has no connections left. The kernel keeps those of killed processes for a
//! minute, and a server without SO_REUSEADDR could not get its port back.
//!
//! Both functions act on the calling thread's network, which must be a private one.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// A closing connection waits for a packet, and nmz may be holding that.
const PATIENCE: Duration = Duration::from_secs(3);
const PROBE_INTERVAL: Duration = Duration::from_millis(1);

/// From now on, a connection is forgotten as soon as it has closed.
pub fn skip_time_wait() -> io::Result<()> {
    fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")
}

/// Nothing announces that the last one has closed.
pub fn await_none() {
    let has_some = |file: &str| {
        let counts = fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
        counts.lines().any(|line| line.starts_with("TCP") && !line.contains(": inuse 0"))
    };
    let limit = Instant::now() + PATIENCE;
    while (has_some("sockstat") || has_some("sockstat6")) && Instant::now() < limit {
        thread::sleep(PROBE_INTERVAL);
    }
}
