//! A scenario's `[[node]]` entries.

use std::num::{NonZeroU8, NonZeroU16};

use orchestrator_core::{Group, Pattern};
use serde::{Deserialize, Serialize};

/// The host on which setup, workload and check run when there are nodes.
pub const CLIENT: &str = "client";
/// The one node of a scenario that names none: the workload itself.
pub const MAIN: &str = "main";
/// Hosts and logs already go by these.
const RESERVED: [&str; 12] = [
    CLIENT,
    "localhost",
    "build",
    "setup",
    "workload",
    "check",
    "rules",
    "losses",
    "faults",
    "operations",
    "violation",
    "watcher",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    name: HostName,
    count: Option<NonZeroU8>,
    pub init: Option<String>,
    pub command: String,
    pub ready: Option<Ready>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ready {
    Port(NonZeroU16),
    Log(Pattern),
    Command(String),
}

/// One of the `count` copies of a node.
pub struct Instance<'a> {
    pub name: String,
    pub index: u8,
    pub node: &'a Node,
}

impl Node {
    pub fn instances(&self) -> impl Iterator<Item = Instance<'_>> {
        (1..=self.count.map_or(1, NonZeroU8::get)).map(|index| {
            let name =
                if self.count.is_some() { format!("{}{index}", self.name.0) } else { self.name.0.clone() };
            Instance { name, index, node: self }
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
struct HostName(String);

impl TryFrom<String> for HostName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let well_formed = name.len() <= 60
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        if !well_formed {
            return Err(format!(
                "`{name}` cannot be a host name: start with a letter, and use up to 60 of a-z, 0-9 and `-`"
            ));
        }
        if RESERVED.contains(&name.as_str()) || name.parse::<Group>().is_ok() {
            return Err(format!("nmz itself uses the name `{name}`; choose another"));
        }
        Ok(Self(name))
    }
}
