//! Namazu's commands, for those who move over. They are left out of the main help.

mod config;
mod explorer;
mod inspectors;
mod orchestrator;
mod tools;
mod workspace;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use nix::sys::signal::SigSet;

pub use self::workspace::resembles_workspace;

/// Namazu's status for anything but bad usage.
const FAILURE: u8 = 1;

/// How `nmz` sees them. The flags are Go's, which its own parser would misread.
#[derive(Subcommand)]
pub enum Hidden {
    #[command(hide = true)]
    Init(Unparsed),
    #[command(hide = true)]
    Orchestrator(Unparsed),
    #[command(hide = true)]
    Inspectors(Unparsed),
    #[command(hide = true)]
    Tools(Unparsed),
    #[command(hide = true)]
    Container(Unparsed),
}

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Unparsed {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

#[derive(Parser)]
#[command(name = "nmz")]
enum Parsed {
    /// Makes a workspace for `nmz run`
    Init {
        /// Replaces an earlier workspace
        #[arg(long)]
        force: bool,
        config: PathBuf,
        materials: PathBuf,
        workspace: PathBuf,
    },
    /// Serves the ports of a configuration until it is stopped [default: REST on 10080]
    Orchestrator { config: Option<PathBuf> },
    /// Runs an inspector with Namazu's events and policies
    #[command(subcommand)]
    Inspectors(inspectors::Inspector),
    /// Reads the runs of a workspace
    #[command(subcommand)]
    Tools(tools::Tool),
}

pub fn execute(command: Hidden) -> Result<u8> {
    let (name, Unparsed { words }) = match command {
        Hidden::Init(words) => ("init", words),
        Hidden::Orchestrator(words) => ("orchestrator", words),
        Hidden::Inspectors(words) => ("inspectors", words),
        Hidden::Tools(words) => ("tools", words),
        Hidden::Container(_) => return conclude(refuse_container()),
    };
    let line = ["nmz", name].map(OsString::from).into_iter().chain(words.into_iter().map(with_two_dashes));
    let matches = with_go_flags(Parsed::command()).get_matches_from(line);
    conclude(match Parsed::from_arg_matches(&matches)? {
        Parsed::Init { force, config, materials, workspace } => {
            workspace::init(&config, &materials, &workspace, force)
        }
        Parsed::Orchestrator { config } => orchestrator::serve(config.as_deref()),
        Parsed::Inspectors(inspector) => inspectors::execute(inspector),
        Parsed::Tools(tool) => tools::execute(tool),
    })
}

/// `nmz run WORKSPACE`
pub fn run(workspace: &Path) -> Result<u8> {
    if std::env::args_os().len() > ["nmz", "run", "WORKSPACE"].len() {
        bail!("{} is a Namazu workspace, which takes no options: each call is one run", workspace.display());
    }
    conclude(workspace::run(workspace))
}

fn refuse_container() -> Result<u8> {
    bail!(
        "`nmz container run` is gone. Start the container yourself, and give its process to `nmz-net --pid` \
         and `nmz-proc attach`; `nmz-fs mount` inspects a volume. See docs/namazu.md"
    )
}

fn conclude(result: Result<u8>) -> Result<u8> {
    Ok(crate::entry::exit_code(result).min(FAILURE))
}

fn with_two_dashes(word: OsString) -> OsString {
    match word.as_bytes() {
        [b'-', first, _, ..] if first.is_ascii_lowercase() => ["-".into(), word].into_iter().collect(),
        _ => word,
    }
}

/// A switch may be given as `-name=false`, and the last of a repeated flag counts.
fn with_go_flags(command: clap::Command) -> clap::Command {
    let adapt = |flag: Arg| match flag.get_action() {
        ArgAction::SetTrue => {
            let flag = if flag.get_default_values().is_empty() { flag.default_value("false") } else { flag };
            let flag = flag.action(ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
            flag.default_missing_value("true").value_parser(config::boolean)
        }
        _ => flag,
    };
    command.args_override_self(true).mut_args(adapt).mut_subcommands(with_go_flags)
}

/// As in Namazu, it runs as nmz's own user. It gets back the signals that nmz has taken over.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    // SAFETY: one system call.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    command
}
