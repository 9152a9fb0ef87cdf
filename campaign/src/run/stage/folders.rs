//! The folders of a run, and the disks under them.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use inspector_fs::{Disk, Losses, Mount, Ownership, Timing};
use orchestrator_core::Layer;
use sandbox::mounts;

use super::Stage;
use crate::control::Verb;

impl Stage<'_> {
    pub(super) fn prepare_folders(&mut self) -> Result<()> {
        self.make_folders()?;
        if (self.scenario.inspects(Layer::Fs) || self.tracer.is_some())
            && let Err(cause) = self.watch_calls()
        {
            self.mounts.iter().for_each(|(_, mount)| mount.disk().hinder(&cause));
        }
        Ok(())
    }

    fn make_folders(&mut self) -> Result<()> {
        let scenario = self.scenario;
        self.launcher.make_folder(&self.scratch.join("work"))?;
        // Each entry is the backing folder, its mount point, its owner's place and its paths' prefix.
        let mut folders = Vec::new();
        for (index, place) in self.places.iter().enumerate() {
            if let Some((_, data)) = &place.data {
                self.launcher.make_folder(data)?;
                folders.push((data.clone(), data.clone(), index, String::new()));
            }
        }
        let originals = scenario.dirs.iter().map(|dir| Ok((scenario.folder.join(dir).canonicalize()?, dir)));
        let mut originals = originals.collect::<Result<Vec<_>>>()?;
        // The copy of a folder holds those inside it.
        originals.sort();
        originals.dedup_by(|(inner, _), (outer, _)| inner.starts_with(outer));
        let owner = if scenario.instances().count() == 1 { 0 } else { self.client() };
        for (number, (original, dir)) in originals.into_iter().enumerate() {
            let copy = self.scratch.join(format!("copy.{number}"));
            copy_folder(&original, &copy)?;
            let prefix = dir.to_string_lossy().trim_start_matches("./").trim_end_matches('/').to_owned();
            folders.push((copy, original, owner, prefix));
        }

        for (backing, mountpoint, place, prefix) in folders {
            if !scenario.inspects(Layer::Fs) {
                mounts::cover(&mountpoint, &backing)?;
                continue;
            }
            let config = inspector_fs::Config {
                backing,
                mountpoint,
                node: self.places[place].name.clone(),
                prefix,
                ownership: Ownership::Scratch,
                model: scenario.disk_model.unwrap_or_default(),
                spill: self.scratch.to_owned(),
            };
            let mount = Mount::new(config, self.file_orchestrator(), |ended| {
                // Ending the run's process makes the run an error, where carrying on would blame the program.
                ended.expect("the file inspector stopped");
            })?;
            self.launcher.withhold(mount.device());
            self.mounts.push((place, mount));
        }
        Ok(())
    }

    /// A node's call of sync(2) covers its own folders. Anybody else's covers all.
    fn watch_calls(&self) -> Result<()> {
        let (places, client) = (self.places.clone(), self.client());
        let gates: Vec<_> =
            (0..=client).map(|place| self.mounts_of(place).next().map(Mount::sync_gate)).collect();
        let disks: Vec<_> =
            self.mounts.iter().map(|(place, mount)| (*place, Arc::clone(mount.disk()))).collect();
        let on_sync = move |caller: Option<i32>| {
            let place = caller.and_then(|caller| places.iter().position(|place| place.runs(caller)));
            if let Some((gate, caller)) = place.and_then(|place| gates[place].as_ref()).zip(caller) {
                gate(caller);
            }
            let node = place.filter(|place| *place != client);
            let covered = disks.iter().filter(|(owner, _)| node.is_none_or(|node| node == *owner));
            covered.for_each(|(_, disk)| disk.sync());
        };
        let tracer = self.tracer.clone();
        sandbox::watch_calls(on_sync, move |thread, waits| {
            tracer.as_ref().is_some_and(|tracer| tracer.let_go(thread, waits))
        })
    }

    pub(super) fn mounts_of(&self, place: usize) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(move |(owner, _)| *owner == place).map(|(_, mount)| mount)
    }

    pub fn disks_of(&self, place: usize) -> impl Iterator<Item = &Arc<Disk>> {
        self.mounts_of(place).map(Mount::disk)
    }

    pub fn sync_all(&self) {
        self.mounts.iter().for_each(|(_, mount)| mount.disk().sync());
    }

    pub fn apply(&self, place: usize, verb: Verb, timing: Timing) -> Result<Losses> {
        ensure!(
            matches!(verb, Verb::Kill | Verb::Status) || !self.mounts.is_empty(),
            "files are not inspected; add fs to `only`"
        );
        let add = |losses: Losses, disk: &Arc<Disk>| verb.apply(disk, timing).map(|more| losses.and(more));
        let losses = self.disks_of(place).try_fold(Losses::default(), add)?;
        ensure!(losses.failures.is_empty(), "the power cut could not undo {}", losses.failures.join("; "));
        Ok(losses)
    }
}

fn copy_folder(original: &Path, copy: &Path) -> Result<()> {
    let output = Command::new("cp").arg("-a").args([original, copy]).output().context("cannot run cp")?;
    ensure!(
        output.status.success(),
        "cannot copy {}: {}",
        original.display(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
