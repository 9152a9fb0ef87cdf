//! `nmz-fs`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Parser;
use inspector_fs::{Config, Mount, Ownership, unmount};
use nix::errno::Errno;
use sandbox::Network;
use sandbox::privileges::Ability;

use crate::options::InspectorOptions;
use crate::session::{Scope, Session, inspect};

const LAYER: (Ability, &str) = (Ability::Files, "fs");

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
        options: InspectorOptions,
    },
    /// Shows one folder, inspected, at another until it is stopped or unmounted
    #[command(after_help = "Example:\n  sudo nmz-fs mount --fault-rate 0.01 /srv/data /mnt/data")]
    Mount {
        /// The folder that holds the files
        backing: PathBuf,
        /// The folder at which to show them
        mountpoint: PathBuf,
        #[command(flatten)]
        options: InspectorOptions,
    },
}

pub fn execute(arguments: Arguments) -> Result<u8> {
    match arguments {
        Arguments::Run { dir, command, options } => {
            inspect(options, LAYER, Scope::Private(Network::Host), |session| {
                let (mount, _) = mount(session, &dir, &dir)?;
                let code = session.await_exit(session.spawn(&command)?)?;
                mount.trouble().map_or(Ok(code), |trouble| bail!(trouble))
            })
        }
        Arguments::Mount { backing, mountpoint, options } => {
            let result =
                inspect(options, LAYER, Scope::Host, |session| serve(session, &backing, &mountpoint));
            // The worker cannot unmount if it is the one that was killed.
            if nix::sys::statfs::statfs(&mountpoint).is_err_and(|errno| errno == Errno::ENOTCONN) {
                unmount(&mountpoint)?;
            }
            result
        }
    }
}

/// Also returns a channel that tells how the file system ended.
fn mount(
    session: &mut Session,
    backing: &Path,
    mountpoint: &Path,
) -> Result<(Mount, crossbeam_channel::Receiver<std::io::Result<()>>)> {
    let config = Config {
        backing: backing.to_owned(),
        mountpoint: mountpoint.to_owned(),
        node: session.node.clone(),
        prefix: String::new(),
        ownership: Ownership::Shared,
    };
    let (stop, (ending, ended)) = (session.stopper(), crossbeam_channel::bounded(1));
    let mount = Mount::new(config, session.orchestrator.clone(), move |result| {
        drop(ending.send(result));
        stop();
    })?;
    session.launcher.withhold(mount.device());
    Ok((mount, ended))
}

fn serve(session: &mut Session, backing: &Path, mountpoint: &Path) -> Result<u8> {
    let (mount, ended) = mount(session, backing, mountpoint)?;
    log::info!("mounted {} on {}", backing.display(), mountpoint.display());
    session.await_stop();
    match ended.try_recv() {
        Ok(result) => result?,
        Err(_) => mount.unmount()?,
    }
    mount.trouble().map_or(Ok(0), |trouble| bail!(trouble))
}
