//! `nmz run WORKSPACE`

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::record::{Step, Verdict};
use super::scripts::{Scripts, supervise};
use super::{CONFIG, MATERIALS, Workspace};
use crate::namazu::config::Config;
use crate::namazu::orchestrator::{Experiment, Running, allow_many_files};

pub fn run(path: &Path) -> Result<u8> {
    let (workspace, config) = (Workspace::open(path)?, Config::load(&path.join(CONFIG))?);
    let script = config.run.as_deref().with_context(|| format!("{CONFIG} names no `run` script"))?;
    let lock = File::open(path)?;
    lock.lock_shared()?;
    let folder = begin(&workspace)?;
    crate::entry::copy_log_to(File::create(folder.join("nmz.log"))?);
    log::info!("running in {}", folder.display());
    allow_many_files()?;

    supervise(|signals| {
        let scripts = Scripts::new(signals, &path.join(MATERIALS), Some(&folder));
        let (trace, steps) = crossbeam_channel::unbounded();
        let running =
            Running::start(&config, Some(Experiment { variables: scripts.variables.clone(), trace }));
        // Nothing has run, and tools stop at a folder without a result.
        let running = running.inspect_err(|_| drop(fs::remove_dir_all(&folder)))?;
        let started = Instant::now();
        let code = scripts.run(script);
        running.finish();
        let required_time = started.elapsed().as_nanos() as u64;
        Step::save_all(&folder, steps.try_iter())?;

        let code = code?;
        let successful = code == 0 && validate(&scripts, config.validate.as_deref())?;
        Verdict { successful, required_time }.save(&folder)?;
        ensure!(code == 0, "the run script exited {code}");
        scripts.require("clean", config.clean.as_deref().filter(|_| successful || !config.keeps_failures))
    })
}

/// Makes the next run's folder, even while other runs do the same.
fn begin(workspace: &Workspace<'_>) -> Result<PathBuf> {
    loop {
        let next = workspace.runs()?.last().map(|last| last.saturating_add(1)).max(workspace.count());
        let count = next.unwrap_or(0).checked_add(1).context("the workspace has run out of numbers")?;
        let folder = workspace.folder(count - 1);
        match fs::create_dir(&folder) {
            Ok(()) => return workspace.set_count(count).map(|()| folder),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error).with_context(|| format!("cannot make {}", folder.display())),
        }
    }
}

fn validate(scripts: &Scripts<'_>, script: Option<&str>) -> Result<bool> {
    let code = script.map(|script| scripts.run(script)).transpose()?;
    match code {
        None => log::warn!("there is no validate script, so the run passes"),
        Some(0) => log::info!("validation succeeded"),
        Some(code) => log::info!("validation failed: the script exited {code}"),
    }
    Ok(code.is_none_or(|code| code == 0))
}
