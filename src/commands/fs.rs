//! `nmz-fs`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail};
use campaign::control::{self, Account, Demand, Request, Verb};
use clap::{Args, Parser};
use inspector_fs::{Config, Disk, Model, Mount, Ownership, Timing, unmount};
use nix::errno::Errno;
use orchestrator_core::{Blow, Crash, Layer, Order, Span, Strike};
use sandbox::Network;

use crate::lazyfs::Fifo;
use crate::options::{InspectorOptions, one_of};
use crate::session::{Scope, Session, inspect};

/// Unlike /tmp, it is on a disk.
const SPILL_FOLDER: &str = "/var/tmp";
const DEAF: &str = "this kernel does not tell a mount of sync(2) or syncfs(2), so they made nothing durable; \
                    use `nmz ctl sync`, or `nmz-fs run`, which sees them";

/// Holds and fails the file operations in one folder
#[derive(Parser)]
#[command(name = "nmz-fs", version)]
pub enum Arguments {
    /// Runs a command once, with a folder inspected in place
    #[command(after_help = "Example:\n  sudo nmz-fs run --dir data --delay 0ms..5ms -- etcd --data-dir data")]
    Run {
        /// The folder. The command sees it at the same path, and its writes land there
        #[arg(long)]
        dir: PathBuf,
        /// A program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        disk: DiskOptions,
        #[command(flatten)]
        options: InspectorOptions,
    },
    /// Shows one folder, inspected, at another until it is stopped or unmounted
    #[command(after_help = "Example:\n  sudo nmz-fs mount --fault-rate 0.01 /srv/data /mnt/data")]
    Mount {
        /// The folder that holds the files
        backing: PathBuf,
        /// The folder at which to show them
        mountpoint: PathBuf,
        /// A named pipe that takes lazyfs::clear-cache and lazyfs::cache-checkpoint. Made if it is missing
        #[arg(long, value_name = "PATH")]
        fifo: Option<PathBuf>,
        #[command(flatten)]
        disk: DiskOptions,
        #[command(flatten)]
        options: InspectorOptions,
    },
}

#[derive(Args, Default)]
pub struct DiskOptions {
    /// Which states a power cut may leave
    #[arg(long, value_name = "MODEL", default_value_t, value_parser = one_of(Model::ALL, Model::name))]
    disk_model: Model,
}

pub fn execute(arguments: Arguments) -> Result<u8> {
    match arguments {
        Arguments::Run { dir, command, disk, options } => {
            inspect(options, Layer::Fs, Scope::Private(Network::Host), |session| {
                run(session, &dir, &disk, &command)
            })
        }
        Arguments::Mount { backing, mountpoint, fifo, disk, options } => {
            let result = inspect(options, Layer::Fs, Scope::Host, |session| {
                let fifo = fifo.map(|path| Fifo::open(&path, &session.launcher)).transpose()?;
                serve(session, (&backing, &mountpoint), &disk, fifo.as_ref())
            });
            // The worker cannot unmount if it is the one that was killed.
            if nix::sys::statfs::statfs(&mountpoint).is_err_and(|errno| errno == Errno::ENOTCONN) {
                unmount(&mountpoint)?;
            }
            result
        }
    }
}

/// Acts on a mount's disk.
#[derive(Clone)]
struct Switch {
    node: String,
    disk: Arc<Disk>,
    /// Calls of sync(2) go unnoticed, and cuts are made all the same.
    is_deaf: bool,
}

impl Switch {
    fn new(session: &Session, mount: &Mount) -> Self {
        Self { node: session.node.clone(), disk: Arc::clone(mount.disk()), is_deaf: false }
    }

    fn throw(&self, verb: Verb, timing: Timing) -> Result<Account> {
        let losses = verb.apply(&self.disk, timing)?;
        let caveat = (self.is_deaf && !losses.listed.is_empty()).then(|| DEAF.to_owned());
        Ok(Account { node: self.node.clone(), verb, losses, caveat, state: None })
    }

    fn throw_and_tell(&self, verb: Verb, timing: Timing) {
        match self.throw(verb, timing) {
            Ok(_) if verb == Verb::Sync => log::info!("{}: all changes are durable", self.node),
            Ok(account) => {
                account.lines().iter().for_each(|line| log::info!("{line}"));
                account.caveat.iter().for_each(|caveat| log::warn!("{caveat}"));
            }
            Err(error) => log::error!("{error:#}"),
        }
    }

    fn offer_to_ctl(self, session: &mut Session, mount: &Mount) -> Result<()> {
        let address = control::address_of_mount(mount.device_number()?);
        control::offer(&mut session.launcher, &address)?;
        control::serve(&address, session.launcher.trust(), move |Request { demand, nodes }| {
            let verb = match demand {
                Demand::Strike(Blow::Crash(Crash::PowerLoss(keep)), Span::Instant) => Verb::PowerLoss(keep),
                Demand::Sync => Verb::Sync,
                Demand::Status => Verb::Status,
                _ => bail!("nmz-fs has no node to kill, pause, part or wait for; that needs `nmz run`"),
            };
            if let Some(other) = nodes.iter().find(|node| **node != self.node) {
                bail!("`{other}` is neither an inspected folder nor this inspector's name, `{}`", self.node);
            }
            Ok(vec![self.throw(verb, Timing::Later)?])
        })
    }
}

/// Also returns a channel that tells how the file system ended.
fn mount(
    session: &mut Session,
    (backing, mountpoint): (&Path, &Path),
    disk: &DiskOptions,
) -> Result<(Mount, crossbeam_channel::Receiver<std::io::Result<()>>)> {
    let config = Config {
        backing: backing.to_owned(),
        mountpoint: mountpoint.to_owned(),
        node: session.node.clone(),
        prefix: String::new(),
        ownership: Ownership::Shared,
        model: disk.disk_model,
        spill: std::env::var_os("TMPDIR")
            .filter(|folder| !folder.is_empty())
            .unwrap_or(SPILL_FOLDER.into())
            .into(),
    };
    let (stop, (ending, ended)) = (session.stopper(), crossbeam_channel::bounded(1));
    let mount = Mount::new(config, session.orchestrator.clone(), move |result| {
        drop(ending.send(result));
        stop();
    })?;
    session.launcher.withhold(mount.device());
    Ok((mount, ended))
}

fn run(session: &mut Session, dir: &Path, options: &DiskOptions, command: &[OsString]) -> Result<u8> {
    let mount = Rc::new(mount(session, (dir, dir), options)?.0);
    let (disk, gate) = (Arc::clone(mount.disk()), mount.sync_gate());
    let on_sync = move |caller: Option<i32>| {
        caller.into_iter().for_each(&gate);
        disk.sync();
    };
    if let Err(cause) = sandbox::watch_calls(on_sync, |_, _| false) {
        mount.disk().hinder(&cause);
    }
    let switch = Switch::new(session, &mount);
    switch.clone().offer_to_ctl(session, &mount)?;

    let crashed = Rc::clone(&mount);
    session.on_order = Box::new(move |order| {
        let Order::Strike { strike: Strike { blow: Blow::Crash(crash), .. }, .. } = order else {
            return Ok(());
        };
        let dying = sandbox::halt(|_| true);
        let _abandoned = crashed.abandon_holds();
        dying.wait();
        switch.throw_and_tell(crash.into(), Timing::Sudden);
        Ok(())
    });
    let code = session.await_exit(session.spawn(command)?)?;
    mount.trouble().map_or(Ok(code), |trouble| bail!(trouble))
}

fn serve(
    session: &mut Session,
    folders: (&Path, &Path),
    options: &DiskOptions,
    fifo: Option<&Fifo>,
) -> Result<u8> {
    let (mount, ended) = mount(session, folders, options)?;
    let switch = Switch { is_deaf: !mount.hears_sync_calls(), ..Switch::new(session, &mount) };
    let listening = switch.clone().offer_to_ctl(session, &mount).and_then(|()| match fifo {
        Some(fifo) => fifo.serve(move |verb| switch.throw_and_tell(verb, Timing::Later)),
        None => Ok(()),
    });
    listening.inspect_err(|_| drop(mount.unmount()))?;
    log::info!("mounted {} on {}", folders.0.display(), folders.1.display());
    session.await_stop();
    match ended.try_recv() {
        Ok(result) => result?,
        Err(_) => mount.unmount()?,
    }
    mount.trouble().map_or(Ok(0), |trouble| bail!(trouble))
}
