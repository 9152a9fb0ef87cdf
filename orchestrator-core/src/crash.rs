//! The ways in which a node can go down.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::words::{count, named_enum};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Crash {
    /// Its processes get SIGKILL. All that they wrote stays.
    Kill,
    PowerLoss(Keep),
}

named_enum! {
    /// Which of the unsynced changes survive a power cut.
    Shape {
        None = "none",
        All = "all",
        /// All but the last few.
        Prefix = "prefix",
        /// Files, and blocks within them, each as of a time of its own.
        Reorder = "reorder",
        /// All but a part of each file's last write.
        Torn = "torn",
        /// Names and lengths without the data.
        Length = "length",
        /// Names and data without the lengths.
        Data = "data",
    }
}

/// Written `torn` or `torn:7`. For a prefix, the seed is the number of changes lost.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Keep {
    pub shape: Shape,
    pub seed: u64,
}

impl Keep {
    pub const NONE: Self = Self { shape: Shape::None, seed: 1 };

    /// Completes "keeping ...".
    pub(crate) fn describe(self) -> String {
        let seed = if self == self.shape.into() { String::new() } else { format!(" (seed {})", self.seed) };
        match self.shape {
            Shape::None => "nothing that was not synced".to_owned(),
            Shape::All => "all that was written".to_owned(),
            Shape::Prefix => format!("all but the last {}", count(self.seed, "change")),
            Shape::Reorder => format!("unsynced blocks out of order{seed}"),
            Shape::Torn => format!("a torn write{seed}"),
            Shape::Length => "unsynced lengths without their data".to_owned(),
            Shape::Data => "unsynced data without its length".to_owned(),
        }
    }
}

impl From<Shape> for Keep {
    fn from(shape: Shape) -> Self {
        Self { shape, ..Self::NONE }
    }
}

impl FromStr for Keep {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((shape, seed)) = text.split_once(':') else { return text.parse::<Shape>().map(Self::from) };
        let seed =
            seed.parse().map_err(|_| format!("expected a whole number after the colon, as in {shape}:3"))?;
        Ok(Self { shape: shape.parse()?, seed })
    }
}

impl fmt::Display for Keep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == self.shape.into() {
            write!(f, "{}", self.shape)
        } else {
            write!(f, "{}:{}", self.shape, self.seed)
        }
    }
}

impl TryFrom<String> for Keep {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Keep> for String {
    fn from(keep: Keep) -> Self {
        keep.to_string()
    }
}
