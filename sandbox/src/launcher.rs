//! Starting the user's commands as if nmz were not there.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, Uid, chdir, chown};

use crate::{Host, Invoker};

pub struct Launcher {
    invoker: Option<Invoker>,
    open_file_limits: (u64, u64),
    withheld: Vec<RawFd>,
    environment: Vec<(&'static str, OsString)>,
}

impl Launcher {
    /// Also raises this process's limit of open files. Commands get the old limit.
    pub fn new() -> Result<Self> {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        Ok(Self {
            invoker: Invoker::find()?,
            open_file_limits: (soft, hard),
            withheld: Vec::new(),
            environment: Vec::new(),
        })
    }

    /// Has children close `descriptor` at once, and not only when `exec` succeeds.
    pub fn withhold(&mut self, descriptor: RawFd) {
        self.withheld.push(descriptor);
    }

    pub fn set_variable(&mut self, name: &'static str, value: OsString) {
        self.environment.push((name, value));
    }

    /// Whether `uid` is root or the user whom commands run as.
    pub fn trust(&self) -> impl Fn(u32) -> bool + Send + Sync + use<> {
        let user = self.invoker.as_ref().map_or(Uid::effective(), |invoker| invoker.uid);
        move |uid| uid == 0 || uid == user.as_raw()
    }

    /// Makes a folder that belongs to the user whom commands run as.
    pub fn make_folder(&self, path: &Path) -> Result<()> {
        std::fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
        self.hand_over(path)
    }

    /// Gives a file to the user whom commands run as.
    pub fn hand_over(&self, path: &Path) -> Result<()> {
        if let Some(invoker) = &self.invoker {
            chown(path, Some(invoker.uid), Some(invoker.gid))?;
        }
        Ok(())
    }

    /// Starts `command` in `folder`, which must be absolute: an inherited working directory would
    /// bypass a mount made over it. The caller reaps the child.
    pub fn spawn(&self, mut command: Command, folder: &Path, host: Option<&Host>) -> Result<Pid> {
        if let Some(invoker) = &self.invoker {
            invoker.describe_to(&mut command);
        }
        command.env("PWD", folder).envs(self.environment.iter().cloned());
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        let (invoker, withheld, host) = (self.invoker.clone(), self.withheld.clone(), host.cloned());
        let (soft, hard) = self.open_file_limits;
        let prepare = move || {
            for descriptor in &withheld {
                // SAFETY: the child never uses or drops its copy of the owner.
                unsafe { libc::close(*descriptor) };
            }
            host.iter().try_for_each(Host::enter)?;
            SigSet::empty().thread_set_mask()?;
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
            invoker.iter().try_for_each(Invoker::become_for_good)?;
            Ok(chdir(&*folder)?)
        };
        // SAFETY: `prepare` makes system calls only, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(prepare) }.spawn();
        let child = child.with_context(|| format!("cannot run `{}`", command.get_program().display()))?;
        Ok(Pid::from_raw(child.id() as i32))
    }

    /// A rule's command. `origin` is the node of the event that set it off.
    pub fn shell_action(script: &str, origin: Option<String>) -> Command {
        let mut command = Self::shell(script);
        command.envs(origin.map(|node| ("NMZ_EVENT_NODE", node)));
        command
    }

    /// `package` is where Debian has it.
    pub fn require(program: &str, package: &str) -> Result<()> {
        let hint = || {
            format!(
                "`{program}` is not on the PATH; install {package}, or under sudo pass `env \"PATH=$PATH\"`"
            )
        };
        which::which(program).map(drop).ok().with_context(hint)
    }

    pub fn shell(script: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command.arg("-c").arg(script);
        command
    }
}
