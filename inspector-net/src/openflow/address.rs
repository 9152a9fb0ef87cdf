//! Where bridges and their controller meet.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

/// It displays as `ovs-vsctl` spells a target.
#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
    /// The socket on which a bridge itself listens, such as /run/openvswitch/br0.mgmt.
    Management(PathBuf),
}

impl Address {
    /// Whether other machines may be able to connect.
    pub fn is_exposed(&self) -> bool {
        matches!(self, Self::Tcp(address) if !address.ip().to_canonical().is_loopback())
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.strip_prefix("unix:").or(text.contains('/').then_some(text)) {
            let kind = if path.ends_with(".mgmt") { Self::Management } else { Self::Unix };
            return Ok(kind(path.into()));
        }
        let text = text.trim_prefix("tcp:").trim_prefix("localhost:");
        let on_loopback = text.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
        on_loopback
            .or_else(|_| text.parse())
            .map(Self::Tcp)
            .map_err(|_| "expected a port, an IP address and a port, or a path with a slash in it")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "tcp:{address}"),
            Self::Unix(path) | Self::Management(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_beyond_the_loopback_are_exposed() {
        let is_exposed = |text: &str| text.parse::<Address>().map(|address| address.is_exposed()).ok();
        for text in ["6653", "localhost:6653", "tcp:127.0.0.2:1", "[::1]:6653", "./a", "unix:a"] {
            assert_eq!(is_exposed(text), Some(false), "{text}");
        }
        for text in ["0.0.0.0:6653", "[::]:6653", "tcp:10.0.0.1:6653"] {
            assert_eq!(is_exposed(text), Some(true), "{text}");
        }
        for text in ["", "65536", "127.0.0.1", "host:6653"] {
            assert_eq!(is_exposed(text), None, "{text}");
        }
    }
}
