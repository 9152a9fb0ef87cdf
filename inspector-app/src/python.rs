//! Python loads `sitecustomize` from `PYTHONPATH` as it starts, and that loads the agent.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Variable, prepend, publish, validate_patterns};

const FILES: [(&str, &str); 7] = [
    ("sitecustomize.py", include_str!("../python/sitecustomize.py")),
    ("nmz_agent.py", include_str!("../python/nmz_agent.py")),
    ("nmz_channel.py", include_str!("../python/nmz_channel.py")),
    ("nmz_events.py", include_str!("../python/nmz_events.py")),
    ("nmz_monitoring.py", include_str!("../python/nmz_monitoring.py")),
    ("nmz_tracing.py", include_str!("../python/nmz_tracing.py")),
    ("nmz_call.py", include_str!("../python/nmz_call.py")),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { lines = [\"shop\"] }")]
pub struct Python {
    /// Patterns of `module.Class.function`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub functions: Vec<String>,
    /// Patterns of modules, or with a `/` of files.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<String>,
}

impl Python {
    /// A shell command that calls one function, as the file `$NMZ_CALL` says, and leaves its findings there.
    pub const CALLER: &str = r#"exec python3 -B "$NMZ_AGENT/nmz_call.py""#;

    /// Every line below the folder that commands run in.
    pub fn of_project() -> Self {
        Self { lines: vec!["./".to_owned()], ..Self::default() }
    }

    /// Such as `python3.11` or `.venv/bin/pytest`.
    pub fn is_interpreter(program: &str) -> bool {
        let name = program.rsplit('/').next().unwrap_or(program);
        ["python", "pytest"].contains(&name.trim_end_matches(|c: char| !c.is_alphabetic()))
    }

    pub fn validate(&self) -> Result<()> {
        ensure!(self.patterns().next().is_some(), "name some `functions` or `lines`");
        validate_patterns(self.patterns())
    }

    pub(crate) fn patterns(&self) -> impl Iterator<Item = &String> {
        self.functions.iter().chain(&self.lines)
    }

    pub(crate) fn install(&self, folder: &Path) -> Result<Variable> {
        FILES.iter().try_for_each(|(name, text)| publish(&folder.join(name), text))?;
        publish(&folder.join("functions"), self.functions.join("\n"))?;
        publish(&folder.join("lines"), self.lines.join("\n"))?;
        Ok(prepend("PYTHONPATH", folder.into(), ":"))
    }
}
