//! Builds the program that a case's vectors are given to.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sandbox::Launcher;
use serde_json::Value;
use walkdir::WalkDir;

use crate::Case;
use crate::case::{NINJA_FOLDER, RUNNER, SOURCES, has_vectors};

const DRIVER: &str = "driver";
const PRESET: &str = "test";

/// Runs commands for a build. Each method gives the output, or `None` unless the command succeeded.
pub trait Builder {
    /// As a test of this name.
    fn step(&mut self, name: &str, folder: &Path, words: &[&str]) -> Option<String>;

    /// Off the record.
    fn ask(&mut self, folder: &Path, words: &[&str]) -> Option<String>;
}

impl Case {
    pub fn require_tools(&self) -> Result<()> {
        if self.is_python() {
            return Launcher::require("python3", "python3");
        }
        let (has_vectors, is_cargo) = (has_vectors(&self.folder), self.is_cargo());
        let tools = [
            ("cmake", "cmake", !is_cargo),
            ("ninja", "ninja-build", !is_cargo),
            ("cargo", "Rust", is_cargo || self.is_library()),
        ];
        let mut needed = tools.into_iter().filter(|(.., is_needed)| has_vectors && *is_needed);
        needed
            .try_for_each(|(program, package, _)| Launcher::require(program, package))
            .with_context(|| format!("cannot build {}", self.name))
    }

    /// Then there is nothing to build.
    pub(crate) fn is_python(&self) -> bool {
        let sources = self.folder.join(SOURCES);
        let builds =
            [sources.join("Cargo.toml"), sources.join("CMakeLists.txt"), self.folder.join("CMakeLists.txt")];
        let mut files = WalkDir::new(sources).into_iter().flatten();
        !builds.iter().any(|file| file.exists())
            && files.any(|file| file.path().extension().is_some_and(|ending| ending == "py"))
    }

    fn is_cargo(&self) -> bool {
        let has = |file| self.folder.join(SOURCES).join(file).exists();
        has("Cargo.toml") && !has("CMakeLists.txt")
    }

    /// Returns the program, or `None` if a step did not succeed.
    pub(crate) fn build(&self, builder: &mut impl Builder) -> Option<Result<PathBuf>> {
        let mut programs =
            if self.is_cargo() { self.cargo("build", SOURCES, builder)? } else { self.cmake(builder)? };
        if self.is_library() {
            programs = self.cargo("build runner", RUNNER, builder)?;
        }
        Some(choose(programs, if self.is_library() { RUNNER } else { DRIVER }))
    }

    fn cargo(&self, step: &str, project: &str, builder: &mut impl Builder) -> Option<Vec<PathBuf>> {
        // With a shared folder, one case's driver would overwrite another's.
        let (manifest, target) =
            (format!("--manifest-path={project}/Cargo.toml"), format!("--target-dir={project}/target"));
        let words =
            ["cargo", "build", "--release", "--message-format=json-render-diagnostics", &manifest, &target];
        let output = builder.step(step, &self.folder, &words)?;
        let messages = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        Some(messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from)).collect())
    }

    fn cmake(&self, builder: &mut impl Builder) -> Option<Vec<PathBuf>> {
        let roots = [self.folder.clone(), self.folder.join(SOURCES)];
        let mut has_preset = |root: &Path, kind: &str| {
            ["CMakePresets.json", "CMakeUserPresets.json"].iter().any(|file| root.join(file).exists())
                && builder
                    .ask(root, &["cmake", &format!("--list-presets={kind}")])
                    // Then configuring will say what is wrong with the file.
                    .is_none_or(|list| {
                        list.lines().any(|line| line.trim_start().starts_with(&format!("\"{PRESET}\"")))
                    })
        };
        let preset = roots.iter().find(|root| has_preset(root, "configure"));
        let has_build_preset = preset.is_some_and(|root| has_preset(root, "build"));
        let root = preset.unwrap_or(&self.folder);
        let sources = if root.join("CMakeLists.txt").exists() { "." } else { SOURCES };
        let how: &[&str] =
            if preset.is_some() { &["--preset", PRESET] } else { &["-G", "Ninja", "-B", NINJA_FOLDER] };
        let output = builder.step("configure", root, &[&["cmake", "-S", sources], how].concat())?;

        // A preset can inherit its folder, or make it from macros.
        let written =
            output.lines().rev().find_map(|line| line.strip_prefix("-- Build files have been written to: "));
        let built = written.unwrap_or(NINJA_FOLDER);
        let what: &[&str] = if has_build_preset { &["--preset", PRESET] } else { &[built] };
        builder.step("build", root, &[&["cmake", "--build"], what].concat())?;
        let files = WalkDir::new(root.join(built))
            .sort_by_file_name()
            .into_iter()
            .flatten()
            .map(walkdir::DirEntry::into_path);
        Some(files.filter(|file| file.ends_with(DRIVER) && file.is_file()).collect())
    }
}

fn choose(programs: Vec<PathBuf>, name: &str) -> Result<PathBuf> {
    let named = programs.iter().filter(|program| program.ends_with(name));
    match (named.min_by_key(|program| program.components().count()), &programs[..]) {
        (Some(program), _) | (None, [program]) => Ok(program.clone()),
        _ => bail!("the build made no program called `{name}`"),
    }
}
