//! The user behind sudo. Their commands run as them, and their files stay theirs.

use std::ffi::CString;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, getgrouplist, setfsgid, setfsuid, setgid, setgroups, setuid};

use crate::network::on_own_thread;

#[derive(Clone)]
pub struct Invoker {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
    account: Option<User>,
}

impl Invoker {
    /// `None` unless this process is root by way of another user's sudo.
    pub fn find() -> Result<Option<Self>> {
        let id = |name| {
            std::env::var(name).ok().map(|text| text.parse::<u32>().with_context(|| format!("bad {name}")))
        };
        let (Some(uid), Some(gid), true) = (id("SUDO_UID"), id("SUDO_GID"), Uid::effective().is_root())
        else {
            return Ok(None);
        };
        let (uid, gid) = (Uid::from_raw(uid?), Gid::from_raw(gid?));
        if uid.is_root() {
            return Ok(None);
        }
        let account = User::from_uid(uid).ok().flatten();
        let groups = match &account {
            Some(account) => getgrouplist(&CString::new(account.name.as_str())?, gid)?,
            None => vec![gid],
        };
        Ok(Some(Self { uid, gid, groups, account }))
    }

    /// From now on the calling thread, and those it starts, open and create files as the invoker, if
    /// there is one. A program that it executes is root again.
    pub fn adopt_for_files() -> Result<()> {
        if let Some(invoker) = Self::find()? {
            setgroups(&invoker.groups).context("cannot take on the groups of the user behind sudo")?;
            setfsgid(invoker.gid);
            setfsuid(invoker.uid);
        }
        Ok(())
    }

    /// Makes or empties a file, as the invoker if there is one.
    pub fn create(path: &Path) -> Result<File> {
        on_own_thread(|| Self::adopt_for_files().and_then(|()| Ok(File::create(path)?)))
    }

    pub(crate) fn describe_to(&self, command: &mut Command) {
        if let Some(account) = &self.account {
            command.env("HOME", &account.dir).env("USER", &account.name).env("LOGNAME", &account.name);
        }
        for name in ["SUDO_UID", "SUDO_GID", "SUDO_USER", "SUDO_COMMAND", "SUDO_HOME"] {
            command.env_remove(name);
        }
    }

    /// Safe between `fork` and `exec`.
    pub(crate) fn become_for_good(&self) -> nix::Result<()> {
        setgroups(&self.groups)?;
        setgid(self.gid)?;
        setuid(self.uid)
    }
}
