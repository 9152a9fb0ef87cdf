//! `expected_debugfs.txt`: commands on what a run left, and patterns for their output.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sandbox::Launcher;

use super::Expected;
use super::patterns::{Patterns, numbered_lines};
use crate::Scenario;

const FILE: &str = Expected::Leftovers.name();
const DEBUGFS: &str = r#"image=$2/$3; [ -e "$image" ] || image=$3; exec debugfs -R "$1" -- "$image""#;

/// Commands in a row, and the patterns that follow them.
pub struct Inquiry {
    pub looks: Vec<Look>,
    pub patterns: Patterns,
}

pub struct Look {
    /// As it was written.
    pub text: String,
    pub number: usize,
    /// The node whose data folder it is about.
    pub node: String,
    /// In that folder.
    path: PathBuf,
    /// A program and its options. `None` leaves the command to debugfs, and the path is then the image.
    program: Option<Vec<&'static str>>,
}

pub fn parse(text: &str, scenario: &Scenario) -> Result<Vec<Inquiry>> {
    let (mut lines, mut inquiries) = (numbered_lines(text).peekable(), Vec::new());
    while lines.next_if(|(_, line)| line.starts_with('#') && !line.contains("@unordered")).is_some() {}
    while let Some(&(number, _)) = lines.peek() {
        let mut looks = Vec::new();
        while let Some((number, line)) = lines.next_if(|(_, line)| line.starts_with('>')) {
            let look = Look::parse(number, line[1..].trim(), scenario);
            looks.push(look.with_context(|| format!("{FILE}:{number}"))?);
        }
        ensure!(!looks.is_empty(), "{FILE}:{number}: this needs a command before it, such as `> cat /log`");
        let patterns = std::iter::from_fn(|| lines.next_if(|(_, line)| !line.starts_with('>')));
        inquiries.push(Inquiry { looks, patterns: Patterns::parse(FILE, patterns)? });
    }
    Ok(inquiries)
}

impl Inquiry {
    pub fn expects_absence(&self) -> bool {
        ["No such file", "File not found"].iter().any(|words| self.patterns.mention(words))
    }
}

impl Look {
    fn parse(number: usize, text: &str, scenario: &Scenario) -> Result<Self> {
        let (program, path) = match &scenario.disk_image {
            Some(image) => (None, &**image),
            None => {
                let (program, path) = split(text)?;
                (Some(program), Path::new(path.trim_matches('"').trim_start_matches('/')))
            }
        };
        let (node, path) = match &scenario.node_names()[..] {
            [only] => (only.clone(), path),
            nodes => nodes
                .iter()
                .find_map(|node| Some((node.clone(), path.strip_prefix(node).ok()?)))
                .with_context(|| {
                    format!("`{}` must start with its node: {}", path.display(), nodes.join(", "))
                })?,
        };
        Ok(Self { text: text.to_owned(), number, node, path: path.to_owned(), program })
    }

    pub fn command(&self, data: &Path) -> Command {
        let mut command =
            self.program.as_ref().map_or_else(|| Launcher::shell(DEBUGFS), |words| Command::new(words[0]));
        match &self.program {
            Some(words) => command.args(&words[1..]).arg(data.join(&self.path)),
            None => command.args(["debugfs", &self.text]).args([data, &self.path]),
        };
        command.env("LC_ALL", "C");
        command
    }
}

/// Into a program with its options, and a path.
fn split(text: &str) -> Result<(Vec<&'static str>, &str)> {
    let (verb, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let rest = rest.trim_start();
    Ok(match (verb, rest.strip_prefix("-l")) {
        ("ls", Some(path)) if path.is_empty() || path.starts_with(' ') => {
            (vec!["ls", "-Al"], path.trim_start())
        }
        _ if rest.starts_with('-') => bail!("the only option is that of `ls -l`"),
        ("ls", _) => (vec!["ls", "-A"], rest),
        ("cat", _) => (vec!["cat"], rest),
        ("stat", _) => (vec!["stat"], rest),
        _ => bail!("`{verb}` is not `cat`, `ls` or `stat`; other commands of debugfs need a `disk_image`"),
    })
}
