//! Mounts inside a private mount namespace.

use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

const NONE: Option<&str> = None;

/// Keeps later mounts from reaching the host, and makes /proc show this pid namespace.
pub(crate) fn detach_from_host() -> Result<()> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
        .context("cannot make the mounts private")?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE).context("cannot mount a private /proc")
}

/// Shows `source` in the place of `target`.
pub fn cover(target: &Path, source: &Path) -> Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)
        .with_context(|| format!("cannot mount over {}", target.display()))
}
