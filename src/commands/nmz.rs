//! `nmz`

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};
use orchestrator_core::Server;
use sandbox::Signals;

use super::{ctl, doctor, history, judge, replay, run, test};
use crate::options::CoreOptions;
use crate::session::Session;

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
    Test(test::Test),
    Ctl(ctl::Ctl),
    Judge(judge::Judge),
    Serve(Serve),
    /// Says what this machine permits, and how to get the rest
    Doctor,
    #[command(name = campaign::run::SUBCOMMAND, hide = true)]
    Keeper,
}

/// Decides for inspectors in other processes, so that they share one order
#[derive(Args)]
#[command(after_help = "Example:
  nmz serve --socket /tmp/nmz.sock --delay 0ms..5ms &
  sudo nmz-fs run --orchestrator /tmp/nmz.sock --dir data -- ./server")]
pub struct Serve {
    /// Where to listen. Only this user and root can connect
    #[arg(long, value_name = "PATH", default_value = "nmz.sock")]
    socket: PathBuf,
    #[command(flatten)]
    core: CoreOptions,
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
        Arguments::Test(arguments) => test::execute(&arguments),
        Arguments::Ctl(arguments) => ctl::execute(arguments),
        Arguments::Judge(arguments) => judge::execute(&arguments),
        Arguments::Serve(arguments) => serve(&arguments),
        Arguments::Doctor => doctor::execute(),
        Arguments::Keeper => campaign::run::serve(),
    }
}

fn serve(arguments: &Serve) -> Result<u8> {
    Session::local(Signals::take_over()?, String::new(), &arguments.core, |_| false)?.conduct(|session| {
        let _server = Server::start(&arguments.socket, session.orchestrator.clone())?;
        log::info!("listening on {}", arguments.socket.display());
        session.await_stop();
        Ok(0)
    })
}
