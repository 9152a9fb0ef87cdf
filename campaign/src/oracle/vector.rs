//! One input to a program, and the exit status and output that it must give.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use regex::Regex;
use serde::{Deserialize, Serialize};
use similar::TextDiff;

/// After this long a diff is finished coarsely.
const DIFF_TIME: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vector {
    pub stdin: String,
    /// A signal counts as its negative number.
    pub rc: i32,
    pub stdout: Stream,
    pub stderr: Stream,
    /// The Python function to call and what must come of it, as JSON, since TOML has no null.
    pub call: Option<String>,
}

/// What the caller of a Python function leaves.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Called {
    /// The function could not be found.
    pub error: Option<String>,
    pub flaws: Vec<String>,
    pub state: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"pattern": "text", "is_regex": false}"#)]
pub struct Stream {
    #[serde(default)]
    pattern: String,
    #[serde(default)]
    is_regex: bool,
}

impl Vector {
    pub(crate) fn validate(&self) -> Result<()> {
        self.stdout.accepts("").context("stdout")?;
        self.stderr.accepts("").map(drop).context("stderr")
    }

    pub(crate) fn accepts(&self, status: ExitStatus) -> bool {
        status.code().or(status.signal().map(|signal| -signal)) == Some(self.rc)
    }
}

impl Stream {
    pub(crate) fn accepts(&self, text: &str) -> Result<bool> {
        if !self.is_regex {
            return Ok(text == self.pattern);
        }
        let regex = Regex::new(&self.pattern)?;
        // In Perl and Python, `$` also matches before a last newline.
        Ok(regex.is_match(text) || text.strip_suffix('\n').is_some_and(|text| regex.is_match(text)))
    }

    pub(crate) fn diff(&self, name: &str, text: &str) -> String {
        let expected = format!("expected {name}{}", if self.is_regex { ", as a regex" } else { "" });
        let diff = TextDiff::configure().timeout(DIFF_TIME).diff_lines(self.pattern.as_str(), text);
        diff.unified_diff().header(&expected, &format!("actual {name}")).to_string()
    }
}
