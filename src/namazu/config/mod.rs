//! Namazu's configuration files.

mod table;
mod values;

use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use campaign::toml_file::read_text;
use orchestrator_core::{ThreadPolicy, Tuning};
use serde_json::{Value, json};

use self::table::Table;
pub use self::values::{boolean, duration};
use crate::options::probability;

const REPLAYABLE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, PartialEq)]
pub struct Config {
    pub init: Option<String>,
    pub run: Option<String>,
    pub validate: Option<String>,
    pub clean: Option<String>,
    pub keeps_failures: bool,
    pub address: IpAddr,
    pub is_insecure: bool,
    pub rest_port: Option<u16>,
    pub protobuf_port: Option<u16>,
    pub starts_disabled: bool,
    pub wait: Wait,
    pub fault_probability: f64,
    pub threads: Option<(ThreadPolicy, Tuning)>,
    /// A command, and the pause before each run of it.
    pub shell: Option<(String, Duration)>,
}

/// How long events are held.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// With equal bounds, events wait in one line.
    Between {
        shortest: Duration,
        longest: Duration,
        prioritized: Vec<String>,
    },
    Hashed {
        seed: String,
        longest: Duration,
    },
}

impl Config {
    /// Warns of each key that means nothing.
    pub fn load(path: &Path) -> Result<Self> {
        let (format, text) = (path.extension().and_then(|ending| ending.to_str()), read_text(path)?);
        let (config, ignored) = Self::parse(format, &text).with_context(|| path.display().to_string())?;
        ignored.iter().for_each(|remark| log::warn!("{}: {remark}", path.display()));
        Ok(config)
    }

    pub fn load_or_default(path: Option<&Path>) -> Result<Self> {
        path.map_or_else(|| Self::read(&mut Table::new(json!({}))?), Self::load)
    }

    fn parse(format: Option<&str>, text: &str) -> Result<(Self, Vec<String>)> {
        let text = text.trim_start_matches('\u{feff}');
        let value: Value = match format {
            Some("toml") => values::from_toml(toml::Value::Table(text.parse()?)),
            Some("yaml" | "yml") => serde_saphyr::from_str(text)?,
            Some("json") => serde_json::from_str(text)?,
            _ => bail!("the name must end in .toml, .yaml, .yml or .json"),
        };
        let mut table = Table::new(value)?;
        let config = Self::read(&mut table)?;
        let mut ignored = Vec::new();
        match table.text("storageType")?.as_deref() {
            None | Some("naive") => {}
            Some("mongodb") => ignored.push("runs go to the workspace's files only, not to MongoDB".into()),
            Some(other) => bail!("storageType is `naive` or `mongodb`, not `{other}`"),
        }
        ignored.extend(table.unread().map(|key| format!("`{key}` has no effect")));
        Ok((config, ignored))
    }

    fn read(table: &mut Table) -> Result<Self> {
        let mut config = Self {
            init: table.text("init")?,
            run: table.text("run")?,
            validate: table.text("validate")?,
            clean: table.text("clean")?,
            keeps_failures: table.get("notCleanIfValidationFail", boolean)?.unwrap_or(false),
            address: table.get("listenAddress", str::parse)?.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            is_insecure: table.get("insecure", boolean)?.unwrap_or(false),
            rest_port: table.get("restPort", values::port)?.flatten(),
            protobuf_port: table.get("pbPort", values::port)?.flatten(),
            starts_disabled: table.get("skipInitOrchestrator", boolean)?.unwrap_or(false),
            wait: read_wait(table)?,
            fault_probability: 0.0,
            threads: None,
            shell: None,
        };
        if policy(table)? == "random" {
            let chance = table.get("explorePolicyParam.faultActionProbability", probability)?;
            config.fault_probability = chance.unwrap_or(0.0);
            config.threads = Some(read_threads(table)?);
            config.shell = read_shell(table)?;
        }
        Ok(config)
    }
}

fn policy(table: &mut Table) -> Result<String> {
    Ok(table.text("explorePolicy")?.unwrap_or_else(|| "random".into()))
}

fn read_wait(table: &mut Table) -> Result<Wait> {
    let name = policy(table)?;
    let mut interval = |key: &str| table.get(&format!("explorePolicyParam.{key}"), duration);
    Ok(match name.as_str() {
        "dumb" => {
            let interval = interval("interval")?.unwrap_or_default();
            Wait::Between { shortest: interval, longest: interval, prioritized: Vec::new() }
        }
        "random" => {
            let shortest = interval("minInterval")?.unwrap_or_default();
            let longest = interval("maxInterval")?.unwrap_or(shortest);
            ensure!(shortest <= longest, "minInterval ({shortest:?}) is above maxInterval ({longest:?})");
            Wait::Between {
                shortest,
                longest,
                prioritized: table.list("explorePolicyParam.prioritizedEntities")?,
            }
        }
        "replayable" => {
            let longest = interval("maxInterval")?.unwrap_or(REPLAYABLE_INTERVAL);
            let written = table.text("explorePolicyParam.seed")?;
            let given = std::env::var("NMZ_REPLAY_SEED").ok().filter(|seed| !seed.is_empty());
            Wait::Hashed { seed: given.or(written).unwrap_or_default(), longest }
        }
        _ => bail!(
            "explorePolicy is `random`, `dumb` or `replayable`, not `{name}`. A policy in Go cannot be loaded; \
             docs/extending.md shows how to write one in Rhai or Rust"
        ),
    })
}

fn read_threads(table: &mut Table) -> Result<(ThreadPolicy, Tuning)> {
    let (key, mut tuning) = (|name| format!("explorePolicyParam.procPolicyParam.{name}"), Tuning::default());
    let policy = match table.text("explorePolicyParam.procPolicy")?.as_deref() {
        None | Some("mild") => {
            tuning.uses_batch = table.get(&key("useBatch"), boolean)?.unwrap_or(tuning.uses_batch);
            ThreadPolicy::Mild
        }
        Some("extreme") => {
            tuning.favoured = table.get(&key("prioritized"), str::parse)?.unwrap_or(tuning.favoured);
            ThreadPolicy::Extreme
        }
        Some("dirichlet") => {
            let chance = table.get(&key("resetProbability"), probability)?;
            tuning.reset_probability = chance.unwrap_or(tuning.reset_probability);
            ThreadPolicy::Dirichlet
        }
        Some(other) => bail!("procPolicy is `mild`, `extreme` or `dirichlet`, not `{other}`"),
    };
    Ok((policy, tuning))
}

fn read_shell(table: &mut Table) -> Result<Option<(String, Duration)>> {
    let interval = table.get("explorePolicyParam.shellActionInterval", duration)?;
    let Some(interval) = interval.filter(|interval| !interval.is_zero()) else { return Ok(None) };
    let command = table.text("explorePolicyParam.shellActionCommand")?;
    Ok(Some((command.context("shellActionInterval needs a shellActionCommand")?, interval)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn toml(text: &str) -> Result<(Config, Vec<String>)> {
        Config::parse(Some("toml"), &text.replace("; ", "\n"))
    }

    fn between(shortest: u64, longest: u64) -> Wait {
        let [shortest, longest] = [shortest, longest].map(Duration::from_millis);
        Wait::Between { shortest, longest, prioritized: Vec::new() }
    }

    #[test]
    fn the_settings_of_namazus_examples_load() {
        let hashed = Wait::Hashed { seed: String::new(), longest: Duration::from_millis(100) };
        let template = "minInterval = '80ms'; maxInterval = '3000ms'; shellActionInterval = '5000ms'; \
                        shellActionCommand = 'echo hello'; faultActionProbability = 0.5";
        for (policy, parameters, wait) in [
            ("random", template, between(80, 3000)),
            ("random", "minInterval = '100ms'; maxInterval = '1000ms'", between(100, 1000)),
            ("random", "minInterval = '5ms'", between(5, 5)),
            ("random", "minInterval = '30ms'; maxInterval = '100ms'", between(30, 100)),
            ("random", "minInterval = '0ms'; maxInterval = '100ms'", between(0, 100)),
            ("replayable", "maxInterval = '100ms'", hashed),
            ("dumb", "", between(0, 0)),
            ("dumb", "interval = '80ms'", between(80, 80)),
        ] {
            let (config, ignored) = toml(&format!(
                "init = 'init.sh'; run = 'run.sh'; validate = 'validate.sh'; clean = 'clean.sh'; restPort = 10080; \
                 notCleanIfValidationFail = 'true'; explorePolicy = '{policy}'; [explorePolicyParam]; {parameters}"
            ))
            .unwrap();
            assert_eq!((config.wait, config.rest_port, config.keeps_failures), (wait, Some(10080), true));
            assert_eq!((config.shell.is_some(), ignored.len()), (parameters == template, 0));
        }
    }

    #[test]
    fn formats_case_and_spelling_make_no_difference() {
        let expected = toml(
            "restPort = 80; [explorePolicyParam]; prioritizedEntities = ['a', 'b']; procPolicy = 'extreme'; \
             faultActionProbability = 1; procPolicyParam.prioritized = 5",
        );
        let expected = expected.unwrap();
        assert_eq!(expected.0.threads.unwrap().1.favoured, 5);
        let yaml = "\u{feff}RESTPORT: '80'\npbPort: -1\nclean:\nexplorepolicyparam:\n  prioritizedEntities: a  b\n  \
                    procPolicy: extreme\n  faultActionProbability: '1.0'\n  ProcPolicyParam: {prioritized: 5}";
        let json = r#"{"restPort": 80.0, "run": "", "explorePolicyParam": {"prioritizedEntities": ["a", "b"],
            "procPolicy": "extreme", "faultActionProbability": 1, "procPolicyParam": {"prioritized": "5"}}}"#;
        for (format, text) in [("yml", yaml), ("json", json)] {
            assert_eq!(Config::parse(Some(format), text).unwrap(), expected);
        }
    }

    #[test]
    fn keys_without_effect_are_named() {
        let (_, ignored) =
            toml("storageType = 'mongodb'; Kill = 'k.sh'; [explorePolicyParam]; maxBound = 9").unwrap();
        assert!(ignored[0].contains("MongoDB"));
        assert_eq!(ignored[1..], ["`explorePolicyParam.maxBound` has no effect", "`Kill` has no effect"]);
    }

    #[test]
    fn what_namazu_misread_is_an_error() {
        let top = [
            ("restPort = 'http'", "restPort"),
            ("restPort = 70000", "65535"),
            ("pbPort = 1.5", "pbPort"),
            ("restPort = 1; RestPort = 2", "twice"),
            ("skipInitOrchestrator = 'yes'", "true or false"),
            ("run = ['a']", "a single value"),
            ("explorePolicy = 'Random'", "not `Random`"),
            ("explorePolicy = 'mypolicy'", "docs/extending.md"),
            ("explorePolicyParam = 5", "a table"),
            ("storageType = 'sql'", "storageType"),
        ];
        let parameters = [
            ("minInterval = 80", "explorePolicyParam.minInterval: `80` is not a duration"),
            ("minInterval = 80.0", "not a duration"),
            ("minInterval = '2s'; maxInterval = '1s'", "above maxInterval"),
            ("faultActionProbability = 1.5", "from 0 to 1"),
            ("faultActionProbability = nan", "faultActionProbability"),
            ("shellActionInterval = '1s'", "needs a shellActionCommand"),
            ("prioritizedEntities = [['a']]", "a single value"),
            ("procPolicy = 'pct'", "not `pct`"),
            ("procPolicy = 'extreme'; procPolicyParam.prioritized = -1", "prioritized"),
        ];
        let parameters = parameters.map(|(text, cause)| (format!("[explorePolicyParam]; {text}"), cause));
        for (text, cause) in top.map(|(text, cause)| (text.to_owned(), cause)).into_iter().chain(parameters) {
            let error = format!("{:#}", toml(&text).expect_err(&text));
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
