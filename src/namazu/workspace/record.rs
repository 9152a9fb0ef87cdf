//! The files in a run's folder.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::ser::PrettyFormatter;
use serde_json::{Serializer, Value, json};

use super::write;

const RESULT: &str = "result.json";
const ACTIONS: &str = "actions";

#[derive(Deserialize)]
pub struct Verdict {
    pub successful: bool,
    /// In nanoseconds.
    pub required_time: u64,
}

impl Verdict {
    pub fn save(&self, folder: &Path) -> Result<()> {
        let Self { successful, required_time } = self;
        save(
            &folder.join(RESULT),
            &json!({ "successful": successful, "required_time": required_time, "metadata": {} }),
        )
    }

    pub fn load(folder: &Path) -> Result<Self> {
        load(&folder.join(RESULT))
    }
}

/// An action, and the event that it answered. Only a history that nmz wrote has the times.
#[derive(Serialize, Deserialize)]
pub struct Step {
    pub action: Value,
    pub decided: Option<SystemTime>,
    pub event: Option<Value>,
    pub arrived: Option<SystemTime>,
}

impl Step {
    pub fn new(action: Value, cause: Option<(Value, SystemTime)>) -> Self {
        let (event, arrived) = cause.unzip();
        Self { action, decided: Some(SystemTime::now()), event, arrived }
    }

    pub fn save_all(folder: &Path, steps: impl Iterator<Item = Self>) -> Result<()> {
        let (actions, steps) = (folder.join(ACTIONS), Vec::from_iter(steps));
        fs::create_dir_all(&actions).with_context(|| format!("cannot make {}", actions.display()))?;
        for (index, Self { action, event, .. }) in steps.iter().enumerate() {
            save(&actions.join(format!("{index}.action.json")), action)?;
            event.iter().try_for_each(|event| save(&actions.join(format!("{index}.event.json")), event))?;
        }
        write(&folder.join("history"), serde_json::to_vec(&steps)?)
    }

    /// Namazu's own history is in Go's gob format, so then the files beside it are read.
    pub fn load_history(path: &Path) -> Result<Vec<Self>> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_slice(&bytes).or_else(|_| Self::load_all(path.parent().unwrap_or(path)))
    }

    pub fn load_all(folder: &Path) -> Result<Vec<Self>> {
        let actions = folder.join(ACTIONS);
        let count = super::names_in(&actions)?.iter().filter(|name| name.ends_with(".action.json")).count();
        let step = |index| {
            let [action, event] =
                ["action", "event"].map(|kind| actions.join(format!("{index}.{kind}.json")));
            let event = event.exists().then(|| load(&event)).transpose()?;
            Ok(Self { action: load(&action)?, decided: None, event, arrived: None })
        };
        (0..count).map(step).collect()
    }
}

fn save(path: &Path, value: &Value) -> Result<()> {
    let mut serializer = Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"\t"));
    value.serialize(&mut serializer)?;
    write(path, serializer.into_inner())
}

fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = campaign::toml_file::read_text(path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).with_context(|| path.display().to_string())
}
