//! Where the endpoints listen, and who may use them.

use std::env::{self, VarError};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use constant_time_eq::constant_time_eq;

use crate::Transport;

const VARIABLE: &str = "NMZ_TOKEN";

/// The secret of REST clients. It cannot be printed.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    pub fn new(secret: String) -> Result<Self> {
        ensure!(
            !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic()),
            "{VARIABLE} must be printable ASCII without spaces"
        );
        Ok(Self(secret))
    }

    pub fn from_environment() -> Result<Option<Self>> {
        match env::var(VARIABLE) {
            Ok(secret) => (!secret.is_empty()).then(|| Self::new(secret)).transpose(),
            Err(VarError::NotPresent) => Ok(None),
            Err(VarError::NotUnicode(_)) => bail!("{VARIABLE} is not text"),
        }
    }

    pub(crate) fn header(&self) -> String {
        format!("Bearer {}", self.0)
    }

    pub(crate) fn is_in(&self, header: &[u8]) -> bool {
        header.split_at_checked("Bearer ".len()).is_some_and(|(scheme, secret)| {
            scheme.eq_ignore_ascii_case(b"Bearer ") && constant_time_eq(secret, self.0.as_bytes())
        })
    }
}

/// Written `10080` for a port on loopback, or `0.0.0.0:10080`.
#[derive(Clone, Copy)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
        let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
        address.map(Self).map_err(|_| "expected a port such as 10080, or an address such as 0.0.0.0:10080")
    }
}

/// Binds sockets, and refuses to open one to other hosts by accident.
pub struct Access {
    pub token: Option<Token>,
    pub is_insecure: bool,
    /// How the user sets `is_insecure`.
    pub opt_out: &'static str,
}

impl Access {
    pub fn rest(&self, address: Address) -> Result<Transport> {
        let remedy = self.token.is_none().then_some("set NMZ_TOKEN to a secret, or");
        self.bind("REST", address, remedy, TcpListener::bind).map(Transport::Rest)
    }

    pub fn protobuf(&self, address: Address) -> Result<Transport> {
        self.bind("protobuf", address, Some("it carries no token, so"), TcpListener::bind)
            .map(Transport::Protobuf)
    }

    pub fn syslog(&self, address: Address) -> Result<Transport> {
        self.bind("syslog", address, Some("it carries no token, so"), UdpSocket::bind).map(Transport::Syslog)
    }

    /// Only an unprotected endpoint has a `remedy`.
    fn bind<T>(
        &self,
        name: &str,
        Address(address): Address,
        remedy: Option<&str>,
        bind: fn(SocketAddr) -> std::io::Result<T>,
    ) -> Result<T> {
        if let Some(remedy) =
            remedy.filter(|_| !self.is_insecure && !address.ip().to_canonical().is_loopback())
        {
            bail!(
                "{name} on {address} would be open to other hosts: {remedy} allow that with {}",
                self.opt_out
            );
        }
        bind(address).with_context(|| format!("cannot listen for {name} on {address}"))
    }
}
