//! Hosts around a router. Every packet between two hosts crosses the router, where one queue sees it.
//!
//! Host `n` is 10.77.n.2 and its end of the router is 10.77.n.1. Hosts have no default route, so a
//! look-up at the machine's DNS server fails at once instead of timing out.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::sethostname;

use crate::netlink::Netlink;

pub const MOST_HOSTS: usize = 250;
const NETWORK: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 0);
/// Indices of links. Those below belong to loopback and to tunnel devices that the kernel may add.
const HOST_LINK: u32 = 100;
const FIRST_ROUTER_LINK: u32 = 101;
/// What the machine lets ordinary users do. A new namespace would start with the kernel's defaults.
const INHERITED_SETTINGS: [&str; 2] =
    ["/proc/sys/net/ipv4/ping_group_range", "/proc/sys/net/ipv4/ip_unprivileged_port_start"];

/// The calling thread's network namespace, which must be a private one.
pub struct Router {
    netlink: Netlink,
    hosts: u8,
}

#[derive(Clone)]
pub struct Host {
    pub address: Ipv4Addr,
    namespaces: Arc<Namespaces>,
}

struct Namespaces {
    network: File,
    hostname: File,
}

impl Router {
    pub fn new() -> Result<Self> {
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot make the private network route")?;
        Ok(Self { netlink: Netlink::open()?, hosts: 0 })
    }

    /// At most [`MOST_HOSTS`] times.
    pub fn add_host(&mut self, name: &str) -> Result<Host> {
        self.hosts += 1;
        let [gateway, address] = [1, 2].map(|last| Ipv4Addr::new(10, 77, self.hosts, last));
        let (namespaces, inside) =
            on_own_thread(|| new_namespaces(name)).with_context(|| format!("cannot make the host {name}"))?;

        let link = FIRST_ROUTER_LINK + u32::from(self.hosts);
        self.netlink.add_cable(
            (link, &format!("host{}", self.hosts)),
            (HOST_LINK, "eth0"),
            namespaces.network.as_fd(),
        )?;
        for (netlink, link, address) in [(&self.netlink, link, gateway), (&inside, HOST_LINK, address)] {
            netlink.add_address(link, address, 24)?;
            netlink.up(link)?;
        }
        inside.add_route(NETWORK, 16, gateway)?;
        Ok(Host { address, namespaces: Arc::new(namespaces) })
    }
}

/// Moves the calling thread to a network of its own, with loopback up.
pub(crate) fn enter_new() -> Result<Netlink> {
    let settings = INHERITED_SETTINGS.map(|path| (path, fs::read(path)));
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    for (path, value) in settings {
        // A container may forbid this, and then only the rare program that needs it is affected.
        let _ = value.and_then(|value| fs::write(path, value));
    }
    let netlink = Netlink::open()?;
    netlink.loopback_up()?;
    Ok(netlink)
}

/// Does `work` in the network namespace of `process`. Threads that it starts stay there.
pub fn in_network_of<T: Send>(process: i32, work: impl FnOnce() -> T + Send) -> Result<T> {
    let theirs = File::open(format!("/proc/{process}/ns/net"))
        .with_context(|| format!("cannot use process {process}"))?;
    ensure!(
        theirs.metadata()?.ino() != fs::metadata("/proc/thread-self/ns/net")?.ino(),
        "process {process} has no network namespace of its own, so all traffic here would be disturbed; \
         pick its packets with an iptables rule, and use --queue"
    );
    on_own_thread(|| setns(theirs, CloneFlags::CLONE_NEWNET).map(|()| work()))
        .with_context(|| format!("cannot enter the network of process {process}"))
}

/// A network namespace to come back to.
pub struct Home(File);

impl Home {
    pub fn here() -> Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self).context("cannot open this network namespace")
    }

    /// Threads that `work` starts stay there.
    pub fn visit<T: Send>(self, work: impl FnOnce() -> T + Send) -> Result<T> {
        on_own_thread(|| setns(self.0, CloneFlags::CLONE_NEWNET).map(|()| work()))
            .context("cannot go back to the machine's network")
    }
}

fn new_namespaces(hostname: &str) -> Result<(Namespaces, Netlink)> {
    let netlink = enter_new()?;
    unshare(CloneFlags::CLONE_NEWUTS)?;
    sethostname(hostname)?;
    let (network, hostname) =
        (File::open("/proc/thread-self/ns/net")?, File::open("/proc/thread-self/ns/uts")?);
    Ok((Namespaces { network, hostname }, netlink))
}

/// Namespaces belong to threads, so a short-lived one can enter them without having to come back.
pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().expect("a namespace thread panicked"))
}

impl Host {
    /// Moves the calling thread to this host. Safe between `fork` and `exec`.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        setns(&self.namespaces.network, CloneFlags::CLONE_NEWNET)?;
        setns(&self.namespaces.hostname, CloneFlags::CLONE_NEWUTS)
    }

    pub fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T> {
        Ok(on_own_thread(|| self.enter().map(|()| work()))?)
    }

    /// Whether a process is on this host, whoever its parent is by now.
    pub fn runs(&self, process: i32) -> bool {
        let theirs = fs::metadata(format!("/proc/{process}/ns/uts"));
        matches!((theirs, self.namespaces.hostname.metadata()), (Ok(theirs), Ok(ours)) if theirs.ino() == ours.ino())
    }
}
