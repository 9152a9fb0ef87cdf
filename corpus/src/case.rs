//! Which folders are cases, and what is to be tested in each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use campaign::{Scenario, toml_file};
use history::Store;
use walkdir::{DirEntry, WalkDir};

pub(crate) const SOURCES: &str = "test_case";
pub(crate) const RUNNER: &str = "runner";
pub(crate) const NINJA_FOLDER: &str = "build-ninja";
pub(crate) const VECTORS: &str = "test_vectors";

pub struct Case {
    /// Its path below the corpus.
    pub name: String,
    /// Absolute.
    pub folder: PathBuf,
    root: PathBuf,
    pub(crate) subjects: Vec<(Kind, PathBuf)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Scenario,
    Failure,
    Vector,
}

impl Case {
    pub(crate) fn is_library(&self) -> bool {
        self.folder.to_string_lossy().ends_with("_lib")
    }

    /// A failure file that was committed as nmz wrote it would go on testing the checkout where it was found.
    pub(crate) fn load(&self, file: &Path) -> Result<Scenario> {
        let (scenario, table) = (Scenario::load(file)?, toml_file::read_text(file)?.parse::<toml::Table>()?);
        let is_absolute =
            table.get("folder").and_then(toml::Value::as_str).is_some_and(|folder| folder.starts_with('/'));
        let is_near = scenario.folder.starts_with(&self.root) || self.root.starts_with(&scenario.folder);
        ensure!(
            is_near || !is_absolute,
            "its `folder` is {}, in another tree; make that relative to the file",
            scenario.folder.display()
        );
        Ok(scenario)
    }
}

pub(crate) fn has_vectors(folder: &Path) -> bool {
    folder.join(SOURCES).is_dir() && folder.join(VECTORS).is_dir()
}

/// In the order of their paths. A failure file belongs to the nearest case above it, or else makes its folder one.
pub fn discover(root: &Path) -> Result<Vec<Case>> {
    let root = &root.canonicalize().with_context(|| format!("cannot read {}", root.display()))?;
    ensure!(root.is_dir(), "{} is not a folder", root.display());
    let mut cases = BTreeMap::<PathBuf, Vec<(Kind, PathBuf)>>::new();
    let walk = WalkDir::new(root).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| entry.depth() == 0 || !is_beside_the_point(entry)) {
        let entry = entry?;
        let (path, parent) = (entry.path(), entry.path().parent().unwrap_or(root));
        let kind = match path.extension() {
            _ if entry.file_type().is_dir() => {
                if has_vectors(path) || path.join(Scenario::FILE_NAME).exists() {
                    cases.insert(path.to_owned(), vectors_of(path)?);
                }
                continue;
            }
            _ if entry.file_name() == Scenario::FILE_NAME => Kind::Scenario,
            Some(ending) if ending == "toml" && is_failure_file(path) => Kind::Failure,
            _ => continue,
        };
        let owner = parent.ancestors().find(|folder| cases.contains_key(*folder)).unwrap_or(parent);
        cases.entry(owner.to_owned()).or_default().push((kind, path.to_owned()));
    }
    let case = |(folder, subjects): (PathBuf, _)| {
        let below = folder.strip_prefix(root).ok().filter(|below| !below.as_os_str().is_empty());
        let name = below.map(Path::as_os_str).or(root.file_name()).unwrap_or_default();
        Case { name: name.to_string_lossy().into_owned(), folder, root: root.clone(), subjects }
    };
    Ok(cases.into_iter().map(case).collect())
}

/// Hidden files, stores, and what belongs to a build.
fn is_beside_the_point(entry: &DirEntry) -> bool {
    let (name, path) = (entry.file_name().to_string_lossy(), entry.path());
    let is_built =
        || [SOURCES, RUNNER, NINJA_FOLDER].contains(&&*name) && path.parent().is_some_and(has_vectors);
    name.starts_with('.')
        || entry.file_type().is_dir()
            && (is_built() || path.join("CACHEDIR.TAG").exists() || Store::is_at(path))
}

fn vectors_of(case: &Path) -> Result<Vec<(Kind, PathBuf)>> {
    if !has_vectors(case) {
        return Ok(Vec::new());
    }
    let walk = WalkDir::new(case.join(VECTORS)).follow_links(true).sort_by_file_name().into_iter();
    let mut files = walk.filter_entry(|entry| !is_beside_the_point(entry)).collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| file.path().extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")));
    Ok(files.into_iter().map(|file| (Kind::Vector, file.into_path())).collect())
}

/// One that no longer parses is told by its looks, so that it is an error and is not passed over.
fn is_failure_file(path: &Path) -> bool {
    let text = toml_file::read_text(path).unwrap_or_default();
    let table = text.parse::<toml::Table>();
    let looks_for = |key: &str| text.lines().any(|line| line.starts_with(&format!("{key} = ")));
    ["format", "workload"]
        .iter()
        .all(|key| table.as_ref().map_or_else(|_| looks_for(key), |table| table.contains_key(*key)))
}
