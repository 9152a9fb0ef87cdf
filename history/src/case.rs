//! What a shard made of a case of `nmz test`, or of the scenario of `nmz run`. Stores hold it as JSON, so fields can only be added.

use serde::{Deserialize, Serialize};

use crate::Shard;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Passed,
    Failed,
    /// Says nothing about the program.
    Error,
    Skipped,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Test {
    pub name: String,
    pub status: Status,
    pub message: String,
    /// The evidence of a failure.
    pub details: String,
    pub remarks: Vec<String>,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub shard: Option<Shard>,
    pub name: String,
    /// Tells cases of one name apart.
    pub subject: String,
    pub is_finished: bool,
    pub tests: Vec<Test>,
}

impl Case {
    /// The least [standing](Self::standing) of one with a test that did not pass.
    pub(crate) const TROUBLED: i64 = 2;

    pub fn has(&self, status: Status) -> bool {
        self.tests.iter().any(|test| test.status == status)
    }

    pub(crate) fn campaign(&self) -> &str {
        self.shard.as_ref().map_or("", |shard| &shard.campaign)
    }

    pub(crate) fn key(&self) -> String {
        format!("{}\n{}", self.name, self.subject)
    }

    /// A record is never replaced by one that stands lower, so a second try hides no failure.
    pub(crate) fn standing(&self) -> i64 {
        i64::from(self.is_finished)
            + Self::TROUBLED * i64::from(self.has(Status::Failed) || self.has(Status::Error))
    }
}
