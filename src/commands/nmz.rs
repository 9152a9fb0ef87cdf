//! `nmz`

use anyhow::Result;
use clap::Parser;

use super::{ctl, doctor, history, judge, replay, run, serve, test};
use crate::namazu;

/// Finds the timing and crash bugs of unmodified Linux programs
#[derive(Parser)]
#[command(name = "nmz", version)]
pub enum Arguments {
    Run(Box<run::Run>),
    Replay(replay::Replay),
    Shrink(replay::Shrink),
    List(history::List),
    Show(history::Show),
    Report(history::Report),
    Prune(history::Prune),
    Merge(history::Merge),
    Test(test::Test),
    Ctl(ctl::Ctl),
    Judge(judge::Judge),
    Serve(serve::Serve),
    /// Says what this machine permits, and how to get the rest
    Doctor,
    #[command(name = campaign::run::SUBCOMMAND, hide = true)]
    Keeper,
    #[command(flatten)]
    Namazu(namazu::Hidden),
}

pub fn execute(arguments: Arguments) -> Result<u8> {
    match arguments {
        Arguments::Run(arguments) => run::run(*arguments),
        Arguments::Replay(arguments) => replay::replay(arguments),
        Arguments::Shrink(arguments) => replay::shrink(arguments),
        Arguments::List(arguments) => history::list(&arguments),
        Arguments::Show(arguments) => history::show(&arguments),
        Arguments::Report(arguments) => history::report(arguments),
        Arguments::Prune(arguments) => history::prune(&arguments),
        Arguments::Merge(arguments) => history::merge(&arguments),
        Arguments::Test(arguments) => test::execute(&arguments),
        Arguments::Ctl(arguments) => ctl::execute(arguments),
        Arguments::Judge(arguments) => judge::execute(&arguments),
        Arguments::Serve(arguments) => serve::execute(arguments),
        Arguments::Doctor => doctor::execute(),
        Arguments::Keeper => campaign::run::serve(),
        Arguments::Namazu(command) => namazu::execute(command),
    }
}
