//! `nmz serve`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use orchestrator_api::{Access, Address, Endpoints, Options, Socket, Token};
use orchestrator_core::Server;
use sandbox::Signals;

use crate::options::CoreOptions;
use crate::session::Session;

const DEFAULT_SOCKET: &str = "nmz.sock";

/// Decides for inspectors in other processes, so that they share one order
#[derive(Args)]
#[command(after_help = "An ADDR is a port on loopback, or an address and a port. If NMZ_TOKEN is set, REST \
clients must bear it, and may be on other hosts.

Example:
  nmz serve --socket /tmp/nmz.sock --delay 0ms..5ms &
  sudo nmz-fs run --orchestrator /tmp/nmz.sock --dir data -- ./server")]
pub struct Serve {
    /// Where to listen. Only this user and root can connect [default: nmz.sock, if no ADDR is given]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Serves REST, for `--orchestrator http://HOST:PORT/api/v3` and for inspectors of your own
    #[arg(long, value_name = "ADDR")]
    rest: Option<Address>,
    /// Takes function events in Namazu's protobuf protocol
    #[arg(long, value_name = "ADDR")]
    protobuf: Option<Address>,
    /// Takes UDP datagrams as log events
    #[arg(long, value_name = "ADDR")]
    syslog: Option<Address>,
    /// Allows an ADDR that other hosts can use without a token
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    core: CoreOptions,
}

pub fn execute(Serve { socket, rest, protobuf, syslog, insecure, core }: Serve) -> Result<u8> {
    let access = Access { token: Token::from_environment()?, is_insecure: insecure, opt_out: "--insecure" };
    let bound = [
        rest.map(|address| access.rest(address)),
        protobuf.map(|address| access.protobuf(address)),
        syslog.map(|address| access.syslog(address)),
    ];
    let bound: Vec<_> = bound.into_iter().flatten().collect::<Result<_>>()?;
    let socket = socket.or_else(|| bound.is_empty().then(|| DEFAULT_SOCKET.into()));

    Session::local(Signals::take_over()?, String::new(), &core, |_| false)?.conduct(|session| {
        let _server =
            socket.as_ref().map(|path| Server::start(path, session.orchestrator.clone())).transpose()?;
        socket.iter().for_each(|path| log::info!("listening on {}", path.display()));
        for transport in &bound {
            log::info!("listening for {}", transport.describe()?);
        }
        let on_all_exited = || log::info!("every protobuf entity has reported its exit");
        let options = Options {
            token: access.token,
            on_all_exited: Some(Box::new(on_all_exited)),
            ..Options::default()
        };
        let _endpoints =
            Endpoints::start(session.orchestrator.clone(), bound.into_iter().map(Socket::from), options)?;
        session.await_stop();
        Ok(0)
    })
}
