//! `nmz init`

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use super::scripts::{Scripts, supervise};
use super::{CONFIG, COUNTER, MATERIALS, Workspace, names_in, run_number, write};
use crate::namazu::config::Config;

pub fn init(config_path: &Path, materials: &Path, path: &Path, force: bool) -> Result<u8> {
    ensure!(
        config_path.extension().is_some_and(|ending| ending == "toml"),
        "a workspace's configuration must be a .toml file"
    );
    let config = Config::load(config_path)?;
    let real = |path: &Path| path.canonicalize().with_context(|| format!("cannot use {}", path.display()));
    let source = real(materials)?;
    ensure!(source.is_dir(), "{} is not a folder", materials.display());

    let nearest = std::path::absolute(path)?.ancestors().find_map(|existing| existing.canonicalize().ok());
    ensure!(
        !nearest.is_some_and(|place| place.starts_with(&source)),
        "the workspace cannot be inside its materials"
    );
    fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
    let folder = real(path)?;
    let lock = File::open(&folder)?;
    lock.try_lock().with_context(|| format!("{} is in use by a run", path.display()))?;
    let names = names_in(path)?;
    if !names.is_empty() {
        ensure!(force, "{} is not empty; -force replaces an earlier workspace", path.display());
        // A link among the materials may lead into the workspace.
        let materials =
            WalkDir::new(&source).into_iter().flatten().filter_map(|entry| entry.path().canonicalize().ok());
        check_disposable(&folder, &names, materials.chain([real(config_path)?]))
            .with_context(|| format!("will not empty {}", path.display()))?;
        // The counter stays, so that another try still finds a workspace.
        for old in names.iter().filter(|name| *name != COUNTER).map(|name| folder.join(name)) {
            let removed = if old.is_dir() { fs::remove_dir_all(&old) } else { fs::remove_file(&old) };
            removed.with_context(|| format!("cannot remove {}", old.display()))?;
        }
    }

    Workspace(path).set_count(0)?;
    write(&path.join(CONFIG), fs::read(config_path)?)?;
    mirror(&source, &path.join(MATERIALS), &source)?;
    supervise(|signals| {
        Scripts::new(signals, &path.join(MATERIALS), None).require("init", config.init.as_deref())?;
        println!("ok");
        Ok(())
    })
}

/// Only what `init` and `run` made may go.
fn check_disposable(
    folder: &Path,
    names: &[String],
    mut inputs: impl Iterator<Item = PathBuf>,
) -> Result<()> {
    ensure!(folder.join(COUNTER).is_file(), "it is no workspace");
    let is_ours =
        |name: &&String| [CONFIG, MATERIALS, COUNTER].contains(&name.as_str()) || run_number(name).is_some();
    if let Some(stranger) = names.iter().find(|name| !is_ours(name)) {
        bail!("`{stranger}` is no part of a workspace");
    }
    if let Some(input) = inputs.find(|input| input.starts_with(folder)) {
        bail!("it holds {}", input.display());
    }
    let inside = format!("{}/", folder.display()).replace('\\', "\\134");
    let inside = inside.replace(' ', "\\040").replace('\t', "\\011").replace('\n', "\\012");
    let mounts = fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    match String::from_utf8_lossy(&mounts)
        .lines()
        .filter_map(|line| line.split(' ').nth(1))
        .find(|place| place.starts_with(&inside))
    {
        Some(place) => bail!("something is mounted on {place}"),
        None => Ok(()),
    }
}

/// Files are hard links where they can be, so that edits of the materials reach the workspace.
fn mirror(from: &Path, to: &Path, root: &Path) -> Result<()> {
    let made = match fs::read_link(from) {
        // A relative link that leads out of the materials would lead elsewhere from the workspace.
        Ok(target) => {
            symlink(from.canonicalize().ok().filter(|real| !real.starts_with(root)).unwrap_or(target), to)
        }
        Err(_) if from.is_dir() => {
            fs::create_dir(to).with_context(|| format!("cannot make {}", to.display()))?;
            for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
                let name = entry?.file_name();
                mirror(&from.join(&name), &to.join(&name), root)?;
            }
            Ok(())
        }
        Err(_) => fs::hard_link(from, to)
            .or_else(|error| if from.is_file() { fs::copy(from, to).map(drop) } else { Err(error) }),
    };
    made.with_context(|| format!("cannot copy {}", from.display()))
}
