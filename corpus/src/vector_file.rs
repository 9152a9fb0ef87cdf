//! `test_vectors/*.json`

use std::path::Path;

use anyhow::{Context, Result};
use campaign::{Stream, Vector, toml_file};
use serde::Deserialize;

/// Other keys are for the runner of a library, or for people.
#[derive(Deserialize)]
pub struct VectorFile {
    pub argv: Option<Vec<String>>,
    stdin: Option<String>,
    rc: Option<i32>,
    stdout: Option<Stream>,
    stderr: Option<Stream>,
}

impl VectorFile {
    /// The inner error is the reason to skip it, whatever else it holds.
    pub fn read(path: &Path) -> Result<Result<Self, String>> {
        #[derive(Deserialize)]
        #[serde(expecting = "an object with keys such as `argv` and `stdout`")]
        struct Caveat {
            has_ub: Option<String>,
        }

        let (text, name) = (toml_file::read_text(path)?, || path.display().to_string());
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str::<Caveat>(text).with_context(name)?.has_ub {
            Some(reason) => Ok(Err(reason)),
            None => serde_json::from_str(text).map(Ok).with_context(name),
        }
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
