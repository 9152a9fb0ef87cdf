//! What to run. A failure file is a scenario too, with a seed and the rules that fired.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use inspector_app::{Java, Python};
use inspector_fs::Model;
use orchestrator_core::duration::Written;
use orchestrator_core::policy::{Allowed, Name, Plan};
use orchestrator_core::{Fault, Layer, Leader, Rule};
use serde::{Deserialize, Serialize};

use crate::node::{CLIENT, Instance, MAIN, Node};
use crate::oracle::{Expected, Vector};
use crate::toml_file;

/// A change to the keys that failure files hold raises it, and keeps older ones readable.
const FORMAT: u32 = 6;
const LONGEST_TITLE: usize = 80;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    format: Option<u32>,
    /// That of the failure, in a failure file.
    pub signature: Option<String>,
    pub seed: Option<u64>,
    /// Where commands run. Absolute once loaded.
    #[serde(default)]
    pub folder: PathBuf,
    timeout: Option<Written>,
    /// Ends the workload once no event has come for this long.
    pub(crate) idle: Option<Written>,
    pub policy: Option<Name>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<Fault>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) boot_faults: bool,
    pub disk_model: Option<Model>,
    pub only: Option<Vec<Layer>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_network: bool,
    /// Folders of which each run gets a private, inspected copy. Relative to `folder`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dirs: Vec<PathBuf>,
    pub build: Option<String>,
    /// The caller has run `build`.
    #[serde(skip)]
    pub is_built: bool,
    pub(crate) setup: Option<String>,
    pub workload: CommandLine,
    pub check: Option<String>,
    /// A policy or a watcher. Relative to `folder`.
    pub script: Option<PathBuf>,
    pub(crate) history: Option<consistency::Check>,
    /// The files in `folder` that judge each run. A failure file has only those that it names.
    pub(crate) expected: Option<Vec<Expected>>,
    /// What the commands of `expected_debugfs.txt` are about, in place of the data folder.
    pub(crate) disk_image: Option<PathBuf>,
    pub vector: Option<Vector>,
    pub java: Option<Java>,
    pub python: Option<Python>,
    pub(crate) endpoints: Option<Ports>,
    /// Whichever of its siblings leads takes this node's part in the rules.
    pub leader: Option<Leader>,
    #[serde(default, rename = "node", skip_serializing_if = "Vec::is_empty")]
    nodes: Vec<Node>,
    #[serde(default, rename = "rule", skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a shell command in quotes, or a list of a program and its arguments")]
pub enum CommandLine {
    Shell(String),
    Arguments(Vec<String>),
}

/// Where on each host's loopback the run takes events from inspectors of the user's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table such as { rest = 10080 }")]
pub(crate) struct Ports {
    pub rest: Option<NonZeroU16>,
    pub protobuf: Option<NonZeroU16>,
    pub syslog: Option<NonZeroU16>,
    /// Ends the workload once every entity that spoke protobuf has reported its exit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub until_exits: bool,
}

impl Scenario {
    pub const FILE_NAME: &str = "nmz.toml";
    pub const LAYERS: [Layer; 4] = [Layer::Fs, Layer::Net, Layer::Proc, Layer::App];

    /// One command and nothing else. `folder` must be absolute.
    pub fn bare(workload: CommandLine, folder: PathBuf) -> Self {
        Self {
            format: None,
            signature: None,
            seed: None,
            folder,
            timeout: None,
            idle: None,
            policy: None,
            faults: Vec::new(),
            boot_faults: false,
            disk_model: None,
            only: None,
            host_network: false,
            dirs: Vec::new(),
            build: None,
            is_built: false,
            setup: None,
            workload,
            check: None,
            script: None,
            history: None,
            expected: None,
            disk_image: None,
            vector: None,
            java: None,
            python: None,
            endpoints: None,
            leader: None,
            nodes: Vec::new(),
            rules: Vec::new(),
        }
    }

    /// `path` is a scenario file, or a folder that holds one.
    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: Option<u32>,
        }

        let path = &if path.is_dir() { path.join(Self::FILE_NAME) } else { path.to_owned() };
        let text = toml_file::read_text(path)?;
        // First by itself: a later format may have keys that this one would call misspelt.
        if let Some(format) =
            toml_file::parse::<Versioned>(path, &text)?.format.filter(|format| !(1..=FORMAT).contains(format))
        {
            bail!(
                "{} has format {format}, and this nmz reads formats 1 to {FORMAT}; upgrade nmz",
                path.display()
            );
        }
        let mut scenario: Self = toml_file::parse(path, &text)?;
        let folder = std::path::absolute(path)?.with_file_name("").join(&scenario.folder);
        scenario.folder = folder.canonicalize().with_context(|| {
            format!(
                "{}: `folder` must name the folder to run in, but is {}",
                path.display(),
                folder.display()
            )
        })?;
        let is_written = scenario.format.is_none() || path.ends_with(Self::FILE_NAME);
        if is_written && scenario.expected.is_none() {
            scenario.expected = Expected::found_in(&scenario.folder);
        }
        Ok(scenario)
    }

    /// Whether something judges what a crash has left.
    pub(crate) fn judges_leftovers(&self) -> bool {
        self.check.is_some() || self.expected.iter().flatten().any(|file| *file == Expected::Leftovers)
    }

    /// Whether a run can fail once all its commands have ended.
    pub(crate) fn is_judged_afterwards(&self) -> bool {
        self.history.is_some() || self.expected.is_some() || self.vector.is_some()
    }

    /// Whether the workload is the only node.
    pub fn is_bare(&self) -> bool {
        self.nodes.is_empty()
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = Instance<'_>> {
        self.nodes.iter().flat_map(Node::instances)
    }

    /// The names of each entry that has several nodes.
    pub(crate) fn siblings(&self) -> Vec<Vec<String>> {
        let names = |node: &Node| Vec::from_iter(node.instances().map(|instance| instance.name));
        self.nodes.iter().map(names).filter(|names| names.len() > 1).collect()
    }

    /// The node that setup, workload and check belong to.
    pub(crate) fn client(&self) -> &'static str {
        if self.is_bare() { MAIN } else { CLIENT }
    }

    pub(crate) fn can_crash(&self, node: &str) -> bool {
        node != CLIENT
    }

    /// The senders that can crash, in the order of their places.
    pub(crate) fn node_names(&self) -> Vec<String> {
        self.senders().into_iter().filter(|name| self.can_crash(name)).collect()
    }

    pub(crate) fn senders(&self) -> Vec<String> {
        self.instances().map(|instance| instance.name).chain([self.client().to_owned()]).collect()
    }

    pub fn layers(&self) -> impl Iterator<Item = Layer> {
        Self::LAYERS.into_iter().filter(|layer| self.inspects(*layer))
    }

    pub(crate) fn inspects(&self, layer: Layer) -> bool {
        self.only.as_ref().is_none_or(|only| only.contains(&layer))
            && !(layer == Layer::Net && self.host_network)
            && (layer != Layer::App || self.java.is_some() || self.python.is_some())
    }

    /// Whether lines are pause points as they are by default, and nothing else is.
    pub fn traces_python_unasked(&self) -> bool {
        self.inspects(Layer::App) && self.java.is_none() && self.python == Some(Python::of_project())
    }

    pub(crate) fn allowed(&self) -> Allowed {
        let victims = self.instances().map(|instance| instance.name).collect();
        Allowed { faults: self.faults.clone(), during_boot: self.boot_faults, victims }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.0)
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = Some(Written(timeout));
    }

    /// With the seed, the rules and the leader of `plan`, and no others.
    pub(crate) fn following(&self, plan: Plan) -> Self {
        Self { seed: Some(plan.seed), rules: plan.rules, leader: plan.leader, ..self.clone() }
    }

    pub(crate) fn plan(&self) -> Plan {
        let (rules, leader) = (self.rules.clone(), self.leader.clone());
        Plan { seed: self.seed.unwrap_or(0), rules, leader, study: None }
    }

    /// The same for a scenario and for its failure files.
    pub fn subject(&self) -> Result<String> {
        let plain = Self {
            signature: None,
            seed: None,
            timeout: None,
            policy: None,
            leader: None,
            rules: Vec::new(),
            ..self.clone()
        };
        Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(plain.to_toml()?.as_bytes())))
    }

    pub fn title(&self) -> String {
        let workload = match &self.workload {
            CommandLine::Shell(script) => Vec::from_iter(script.split_whitespace()).join(" "),
            CommandLine::Arguments(words) => words.join(" "),
        };
        let title = format!("{}: {workload}", self.folder.file_name().unwrap_or_default().display());
        title.chars().take(LONGEST_TITLE).collect()
    }

    /// `reason` heads it as a comment.
    pub(crate) fn to_failure_file(&self, reason: &str) -> Result<String> {
        let advice = if self.folder.is_absolute() {
            " Before you commit it, make `folder` relative to the file."
        } else {
            ""
        };
        let reason = reason.replace(char::is_control, " ");
        Ok(format!("# {reason}\n# `nmz replay` runs this file again.{advice}\n\n{}", self.to_toml()?))
    }

    pub(crate) fn to_toml(&self) -> Result<String> {
        let without_rules = Self { format: Some(FORMAT), rules: Vec::new(), ..self.clone() };
        let mut text = toml::to_string(&without_rules)?;
        // The serializer would spread each rule over three tables.
        for rule in &self.rules {
            text += "\n[[rule]]\n";
            let table = toml::Table::try_from(rule)?;
            for key in Rule::KEYS {
                text.extend(table.get(key).map(|value| format!("{key} = {value}\n")));
            }
        }
        Ok(text)
    }
}
