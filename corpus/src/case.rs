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
const VECTORS: &str = "test_vectors";

pub struct Case {
    /// Its path below the corpus.
    pub name: String,
    /// Absolute.
    pub folder: PathBuf,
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
        let (path, mut folders) = (entry.path(), entry.path().ancestors().skip(1));
        let (parent, grandparent) = (folders.next().unwrap_or(root), folders.next().unwrap_or(root));
        let ending = path.extension().unwrap_or_default();
        if entry.file_type().is_dir() {
            if has_vectors(path) || path.join(Scenario::FILE_NAME).exists() {
                cases.insert(path.to_owned(), Vec::new());
            }
            continue;
        }
        let kind = match () {
            _ if ending.eq_ignore_ascii_case("json")
                && parent.ends_with(VECTORS)
                && has_vectors(grandparent) =>
            {
                Kind::Vector
            }
            _ if ending == "toml" && is_failure_file(path) => Kind::Failure,
            _ if entry.file_name() == Scenario::FILE_NAME => Kind::Scenario,
            _ => continue,
        };
        let owner = parent.ancestors().find(|folder| cases.contains_key(*folder)).unwrap_or(parent);
        cases.entry(owner.to_owned()).or_default().push((kind, path.to_owned()));
    }
    let case = |(folder, subjects): (PathBuf, _)| {
        let below = folder.strip_prefix(root).ok().filter(|below| !below.as_os_str().is_empty());
        let name = below.map(Path::as_os_str).or(root.file_name()).unwrap_or_default();
        Case { name: name.to_string_lossy().into_owned(), folder, subjects }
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

/// By its looks, so that one that no longer parses is an error, and is not passed over.
fn is_failure_file(path: &Path) -> bool {
    let text = toml_file::read_text(path).unwrap_or_default();
    let keys = || {
        text.lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, _)| key.trim_matches([' ', '\t', '\u{feff}']))
    };
    ["format", "workload"].iter().all(|wanted| keys().any(|key| key == *wanted))
}
