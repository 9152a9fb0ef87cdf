//! `test_vectors/*.json`

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use campaign::{Stream, Vector, toml_file};
use inspector_app::Python;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::case::SOURCES;

/// Other keys are for the runner of a library, or for people.
#[derive(Deserialize)]
pub struct VectorFile {
    pub argv: Option<Vec<String>>,
    stdin: Option<String>,
    rc: Option<i32>,
    stdout: Option<Stream>,
    stderr: Option<Stream>,
    module: Option<String>,
    function: Option<String>,
    import_paths: Option<Vec<String>>,
    /// Kept as written, with the order of their keys and all digits of their numbers.
    lib_state_in: Option<Box<RawValue>>,
    lib_state_out: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct Call<'a> {
    module: &'a str,
    function: &'a str,
    import_paths: &'a [String],
    lib_state_in: &'a RawValue,
    lib_state_out: &'a RawValue,
}

const STATE_KEYS: [&str; 6] = ["result", "exception", "before", "after", "covered", "missed"];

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

    pub fn calls_python(&self) -> bool {
        self.module.is_some()
    }

    /// Every line under its import paths, and of its module, is a pause point.
    pub fn into_python_call(self) -> Result<(Vector, Python)> {
        let (Some(module), Some(function)) = (&self.module, &self.function) else {
            bail!("a vector for Python needs `module` and `function`");
        };
        let (nothing, sources) = (RawValue::from_string("{}".to_owned())?, [SOURCES.to_owned()]);
        let import_paths = self.import_paths.as_deref().unwrap_or(&sources);
        let [lib_state_in, lib_state_out] =
            [&self.lib_state_in, &self.lib_state_out].map(|state| state.as_deref().unwrap_or(&nothing));
        ensure!(
            lib_state_in.get().starts_with(['[', '{']),
            "`lib_state_in` must be a list of arguments, or an object of them by name"
        );
        let expected: BTreeMap<String, IgnoredAny> =
            serde_json::from_str(lib_state_out.get()).ok().context("`lib_state_out` must be an object")?;
        if let Some(key) = expected.keys().find(|key| !STATE_KEYS.contains(&key.as_str())) {
            bail!("`lib_state_out` has `{key}`, which is none of: {}", STATE_KEYS.join(", "));
        }
        let call =
            serde_json::to_string(&Call { module, function, import_paths, lib_state_in, lib_state_out })?;
        let lines = import_paths.iter().map(|path| format!("{path}/")).chain([module.clone()]).collect();
        Ok((Vector { call: Some(call), ..self.into_vector() }, Python { lines, ..Python::default() }))
    }

    pub fn into_vector(self) -> Vector {
        Vector {
            call: None,
            stdin: self.stdin.unwrap_or_default(),
            rc: self.rc.unwrap_or_default(),
            stdout: self.stdout.unwrap_or_default(),
            stderr: self.stderr.unwrap_or_default(),
        }
    }
}
