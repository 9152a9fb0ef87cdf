//! `test_vectors/*.json`

use std::path::Path;

use anyhow::{Context, Result};
use campaign::{Stream, Vector, toml_file};
use serde::Deserialize;

/// Other keys are for the runner of a library, or for people.
#[derive(Deserialize)]
#[serde(expecting = "an object with keys such as `argv` and `stdout`")]
pub struct VectorFile {
    pub argv: Option<Vec<String>>,
    pub has_ub: Option<String>,
    stdin: Option<String>,
    rc: Option<i32>,
    stdout: Option<Stream>,
    stderr: Option<Stream>,
}

impl VectorFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = toml_file::read_text(path)?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(|| path.display().to_string())
    }

    pub fn into_vector(self) -> Vector {
        Vector {
            stdin: self.stdin.unwrap_or_default(),
            rc: self.rc.unwrap_or_default(),
            stdout: self.stdout.unwrap_or_default(),
            stderr: self.stderr.unwrap_or_default(),
        }
    }
}
