//! Reading the TOML files that users write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use orchestrator_core::Rule;
use serde::Deserialize;
use serde::de::DeserializeOwned;

const LARGEST: u64 = 64 << 20;

pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST + 1).read_to_string(&mut text));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(text.len() as u64 <= LARGEST, "{} is larger than the limit of 64 MiB", path.display());
    // In a multi-line string, a carriage return would reach the shell as part of a word.
    Ok(text.replace("\r\n", "\n"))
}

pub(crate) fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| anyhow!("{}: {}", path.display(), error.to_string().trim_end()))
}

/// Reads a file that holds `[[rule]]` entries and nothing else.
pub fn read_rules(path: &Path) -> Result<Vec<Rule>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Rules {
        #[serde(default)]
        rule: Vec<Rule>,
    }
    Ok(parse::<Rules>(path, &read_text(path)?)?.rule)
}
