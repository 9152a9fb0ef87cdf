//! Mounting and unmounting.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fuser::{Session, SessionACL};
use nix::mount::{MntFlags, MsFlags};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{getegid, geteuid};
use orchestrator_core::Orchestrator;

use crate::filesystem::Inspector;
use crate::gate::{Abandonment, Gate};
use crate::listings::Listings;
use crate::power::{Spill, Unsynced};
use crate::syncs::Syncs;
use crate::tree::Tree;
use crate::volume::Volume;
use crate::{Disk, Model, descriptors};

/// How long a change made behind the mount can go unnoticed.
const SHARED_TTL: Duration = Duration::from_secs(1);
const SCRATCH_TTL: Duration = Duration::from_secs(3600);

pub struct Config {
    pub backing: PathBuf,
    /// May be `backing` itself.
    pub mountpoint: PathBuf,
    pub node: String,
    /// Goes before each path in events, to tell several mounts of one node apart.
    pub prefix: String,
    pub ownership: Ownership,
    pub model: Model,
    /// A folder outside every mount of this process, for an unnamed file of unsynced changes.
    pub spill: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    /// The user's own folder: syncs reach the disk, and others may change it behind the mount.
    Shared,
    /// A folder that only this mount uses and that is thrown away: syncs are events and no more.
    Scratch,
}

pub struct Mount {
    disk: Arc<Disk>,
    gate: Arc<Gate>,
    device: RawFd,
    mountpoint: PathBuf,
}

impl Mount {
    /// Mounts in the caller's mount namespace, and calls `on_end` once the file system is gone.
    ///
    /// The calling process must keep out of the mount: killed in the middle of a request to
    /// itself, it could never end.
    pub fn new(
        config: Config,
        orchestrator: Arc<dyn Orchestrator>,
        on_end: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> Result<Self> {
        let (backing_path, mountpoint) = (folder(&config.backing)?, folder(&config.mountpoint)?);
        ensure!(mountpoint.parent().is_some(), "the root folder cannot be inspected; name a folder below it");
        ensure!(
            mountpoint == backing_path || !mountpoint.starts_with(&backing_path),
            "the mount point {} lies inside {}, so the mount would contain itself; put it elsewhere",
            mountpoint.display(),
            backing_path.display()
        );
        let disk = Disk::new(volume(&config, &backing_path)?);

        let device = File::options().read(true).write(true).open("/dev/fuse");
        let device = device.context("cannot open /dev/fuse (`nmz doctor` says how to get it)")?;
        let raw_device = device.as_raw_fd();
        let options = format!(
            "fd={raw_device},rootmode=40000,user_id={},group_id={},default_permissions,allow_other",
            geteuid(),
            getegid()
        );
        nix::mount::mount(
            Some("nmz"),
            &mountpoint,
            Some("fuse.nmz"),
            flags_of(&backing_path)?,
            Some(&*options),
        )
        .with_context(|| format!("cannot mount on {}", mountpoint.display()))?;

        crate::sys::keep_large_buffers_untouched();
        let gate = Gate::new(orchestrator, config.node);
        let inspector =
            Inspector::new(Arc::clone(&disk), Arc::clone(&gate), Syncs::new(config.ownership), raw_device);
        let session = Session::from_fd(inspector, device.into(), SessionACL::All, fuser::Config::default())
            .inspect_err(|_| drop(unmount(&mountpoint)))
            .context("the kernel refused the FUSE session")?;
        disk.notifier.get_or_init(|| session.notifier());
        thread::spawn(move || on_end(session.run()));
        Ok(Self { disk, gate, device: raw_device, mountpoint })
    }

    pub fn disk(&self) -> &Arc<Disk> {
        &self.disk
    }

    /// The number that `stat` gives for its files. Asking for it sends no request.
    pub fn device_number(&self) -> io::Result<u64> {
        Ok(crate::sys::cached_device(&self.mountpoint)?)
    }

    /// Whether the kernel tells it of sync(2) and syncfs(2).
    pub fn hears_sync_calls(&self) -> bool {
        self.disk.hears_sync_calls.load(Ordering::Relaxed)
    }

    /// Returns what makes an event of a thread's call of sync(2), and waits until that may go ahead.
    pub fn sync_gate(&self) -> impl Fn(i32) + Send + use<> {
        let gate = Arc::clone(&self.gate);
        move |thread| gate.pass_sync(thread as u32)
    }

    /// Call it once the node's processes have been sent SIGKILL, and keep the result until they are dead.
    /// What they had asked for never happens.
    pub fn abandon_holds(&self) -> Abandonment<'_> {
        self.gate.abandon()
    }

    /// The descriptor that keeps the mount alive. A forked child must close it before it touches
    /// the mount, or it could be left waiting for itself.
    pub fn device(&self) -> RawFd {
        self.device
    }

    pub fn unmount(&self) -> io::Result<()> {
        unmount(&self.mountpoint)
    }

    /// Says so if the inspector itself made an operation fail.
    pub fn trouble(&self) -> Option<String> {
        descriptors::ran_out().then(|| {
            "the file inspector ran out of descriptors: it needs one for each deleted file that is still open; raise `ulimit -Hn`".to_owned()
        })
    }
}

/// Detaches the mount even while it is in use.
pub fn unmount(mountpoint: &Path) -> io::Result<()> {
    Ok(nix::mount::umount2(mountpoint, MntFlags::MNT_DETACH)?)
}

fn volume(config: &Config, backing: &Path) -> Result<Volume> {
    let tree =
        Tree::open(backing, &config.prefix).with_context(|| format!("cannot open {}", backing.display()))?;
    let spill = Spill::new(&config.spill).with_context(|| {
        format!("cannot keep unsynced changes in {}; set TMPDIR to a writable folder", config.spill.display())
    })?;
    let unsynced = Unsynced::new(config.model, spill, Spill::share_of(backing)?);
    let ttl = if config.ownership == Ownership::Shared { SHARED_TTL } else { SCRATCH_TTL };
    Ok(Volume { tree, unsynced, listings: Listings::default(), ttl, last_handle: 0 })
}

fn folder(path: &Path) -> Result<PathBuf> {
    let real = path.canonicalize().with_context(|| format!("cannot use the folder {}", path.display()))?;
    ensure!(real.is_dir(), "{} is not a folder", path.display());
    Ok(real)
}

/// The mount forbids what the backing folder's mount forbids.
fn flags_of(backing: &Path) -> Result<MsFlags> {
    let present = statvfs(backing)?.flags();
    let pairs = [
        (FsFlags::ST_RDONLY, MsFlags::MS_RDONLY),
        (FsFlags::ST_NOSUID, MsFlags::MS_NOSUID),
        (FsFlags::ST_NODEV, MsFlags::MS_NODEV),
        (FsFlags::ST_NOEXEC, MsFlags::MS_NOEXEC),
    ];
    Ok(pairs.into_iter().filter(|(flag, _)| present.contains(*flag)).map(|(_, flag)| flag).collect())
}
