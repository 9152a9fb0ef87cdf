//! How `nmz ctl` reaches a run or a file inspector.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow, bail};
use inspector_fs::{Disk, Losses, Timing};
use nix::fcntl::OFlag;
use nix::sys::socket::{getsockopt, sockopt};
use orchestrator_core::words::count;
use orchestrator_core::{Blow, Crash, Keep, Span};
use sandbox::Launcher;
use serde::{Deserialize, Serialize};

use crate::wire;

/// Gives commands the socket: a path, or `@` and an abstract name.
pub const VARIABLE: &str = "NMZ_CONTROL";
const PATIENCE: Duration = Duration::from_secs(5);

/// What is done to a disk.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Verb {
    PowerLoss(Keep),
    Kill,
    Sync,
    Status,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Demand {
    Strike(Blow, Span),
    Sync,
    Status,
    /// Is answered once timed outages have ended and the nodes are ready.
    Wait,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub demand: Demand,
    /// None means all.
    pub nodes: Vec<String>,
}

/// What one node lost, or for a status, what it could lose.
#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub node: String,
    pub verb: Verb,
    pub losses: Losses,
    /// Why the losses may hold more than the program expects.
    pub caveat: Option<String>,
    /// For the status of a cluster's node: whether it runs, and whom it cannot reach.
    pub state: Option<String>,
}

impl Account {
    pub fn lines(&self) -> Vec<String> {
        let word = match self.verb {
            Verb::PowerLoss(_) => "lost",
            Verb::Status => "unsynced",
            Verb::Kill | Verb::Sync => return Vec::new(),
        };
        let heading = match self.losses.listed.len() as u64 + self.losses.unlisted {
            0 => format!("{}: nothing {word}", self.node),
            changes => format!("{}: {} {word}:", self.node, count(changes, "change")),
        };
        let state = self.state.iter().map(|state| format!("{}: {state}", self.node));
        state.chain([heading]).chain(self.losses.lines().map(|line| format!("  {line}"))).collect()
    }
}

impl Verb {
    /// Does the disk's part.
    pub fn apply(self, disk: &Disk, timing: Timing) -> Result<Losses> {
        if let (Self::PowerLoss(_), Some(cause)) = (self, disk.hindrance()) {
            bail!("a power cut could lose synced data: {cause}");
        }
        let losses = match self {
            Self::PowerLoss(keep) => disk.cut_power(keep, timing),
            Self::Status => disk.unsynced(),
            Self::Kill => Ok(disk.intact()),
            Self::Sync => {
                disk.sync();
                Ok(Losses::default())
            }
        };
        losses.context("cannot read the record of unsynced changes")
    }
}

impl From<Crash> for Verb {
    fn from(crash: Crash) -> Self {
        match crash {
            Crash::PowerLoss(keep) => Self::PowerLoss(keep),
            Crash::Kill => Self::Kill,
        }
    }
}

/// Lets the commands that `launcher` starts call `nmz ctl`, however nmz itself was found.
pub fn offer(launcher: &mut Launcher, address: &str) -> Result<()> {
    let inherited = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    launcher
        .set_variable("PATH", [inherited, env::current_exe()?.with_file_name("").into()].join(":".as_ref()));
    launcher.set_variable(VARIABLE, address.into());
    Ok(())
}

/// The address of the inspector whose mount has this device number. It is no file, so it cannot be
/// left behind.
pub fn address_of_mount(device: u64) -> String {
    format!("@nmz-fs/{device}")
}

/// A socket's path must be short and TMPDIR need not be, so the way leads through the open folder.
fn parse(address: &str) -> io::Result<(Option<File>, SocketAddr)> {
    let Some((folder, name)) = address.rsplit_once('/').filter(|_| !address.starts_with('@')) else {
        return Ok((None, SocketAddr::from_abstract_name(address.trim_start_matches('@'))?));
    };
    let folder = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(folder)?;
    let address = SocketAddr::from_pathname(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))?;
    Ok((Some(folder), address))
}

/// Gives each request to `handle`, on a thread of its own.
pub fn serve(
    address: &str,
    admits: impl Fn(u32) -> bool + Send + Sync + 'static,
    handle: impl Fn(Request) -> Result<Vec<Account>> + Send + Sync + 'static,
) -> Result<()> {
    let listener = parse(address).and_then(|(_folder, address)| UnixListener::bind_addr(&address));
    let listener = listener.with_context(|| format!("cannot listen for `nmz ctl` on {address}"))?;
    let converse = move |stream: UnixStream| -> Result<()> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let answer = match admits(getsockopt(&stream, sockopt::PeerCredentials)?.uid()) {
            true => handle(wire::receive(&stream)?),
            false => Err(anyhow!("only root and the user who started the inspector may control it")),
        };
        wire::send(&stream, &answer.map_err(|error| format!("{error:#}")))
    };
    thread::spawn(move || {
        thread::scope(|scope| {
            for stream in listener.incoming().flatten() {
                // A client that breaks off harms only itself.
                drop(thread::Builder::new().spawn_scoped(scope, || drop(converse(stream))));
            }
        });
    });
    Ok(())
}

pub fn connect(address: &str) -> io::Result<UnixStream> {
    let (_folder, address) = parse(address)?;
    UnixStream::connect_addr(&address)
}

/// Sends all requests before it reads an answer, so that several mounts are cut together.
pub fn ask(requests: &[(UnixStream, Request)]) -> Result<Vec<Account>> {
    // A refusal can come before the request is read, so only the answer tells what went wrong.
    requests.iter().for_each(|(stream, request)| drop(wire::send(stream, request)));
    let mut accounts = Vec::new();
    for (stream, _) in requests {
        let answer: Result<Vec<Account>, String> = wire::receive(stream).context("nmz did not answer")?;
        accounts.extend(answer.map_err(|error| anyhow!(error))?);
    }
    Ok(accounts)
}
