//! `nmz doctor`: tries each ability for real, in namespaces that then vanish.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use inspector_fs::{Mount, Ownership};
use inspector_net::Traffic;
use inspector_proc::Tracer;
use orchestrator_core::policy::Dumb;
use orchestrator_core::{Action, Layer, Local, Op, Orchestrator, Rule, Scheduler, ThreadPolicy, Trigger};
use sandbox::privileges::{Ability, require};
use sandbox::{Launcher, Network, Router};

type Probe = fn() -> Result<()>;

const NAMESPACES: &str = "private namespaces";
const CHECKS: [(&str, &[Ability], Probe); 6] = [
    ("files (FUSE)", &[Ability::Files], files),
    ("packets (NFQUEUE)", &[Ability::Network], packets),
    ("hosts (veth)", &[Ability::Network], || Router::new()?.add_host("probe").map(drop)),
    ("threads: mild", &[], || threads(ThreadPolicy::Mild)),
    ("threads: real-time", &[], || threads(ThreadPolicy::Extreme).and(threads(ThreadPolicy::Dirichlet))),
    ("threads: tracing, breakpoints and priorities", &[], tracing),
];

/// Exits 1 if anything is missing.
pub fn execute() -> Result<u8> {
    let isolated = require(&[Ability::Namespaces, Ability::Network])
        .and_then(|()| sandbox::isolated(Network::Private, |entered| examine(&entered.map(drop))));
    Ok(isolated.map_or_else(|error| examine(&Err(error)), sandbox::exit_code))
}

fn examine(namespaces: &Result<()>) -> u8 {
    let mut healthy = print(NAMESPACES, namespaces);
    for (name, abilities, probe) in CHECKS {
        let result = require(abilities).and_then(|()| {
            ensure!(namespaces.is_ok(), "not tried without {NAMESPACES}");
            probe()
        });
        healthy &= print(name, &result);
    }
    u8::from(!healthy)
}

fn print(name: &str, result: &Result<()>) -> bool {
    let _ = match result {
        Ok(()) => writeln!(io::stdout(), "ok       {name}"),
        Err(error) => writeln!(io::stdout(), "missing  {name}: {error:#}"),
    };
    result.is_ok()
}

fn quiet_core() -> Arc<dyn Orchestrator> {
    Arc::new(Local::start(Scheduler::new(0, Box::new(Dumb), Vec::new()), drop))
}

fn files() -> Result<()> {
    File::options().read(true).write(true).open("/dev/fuse").context(
        "cannot open /dev/fuse; run `modprobe fuse`, or start the container with --device /dev/fuse",
    )?;
    let folder = std::env::temp_dir();
    let (node, prefix) = (String::new(), String::new());
    let config = inspector_fs::Config {
        backing: folder.clone(),
        mountpoint: folder.clone(),
        spill: folder,
        model: Default::default(),
        node,
        prefix,
        ownership: Ownership::Scratch,
    };
    Ok(Mount::new(config, quiet_core(), drop)?.unmount()?)
}

fn packets() -> Result<()> {
    let core = quiet_core();
    let config = inspector_net::Config {
        traffic: Traffic::Loopback,
        hosts: Vec::new(),
        node: String::new(),
        duplicates: false,
        capture: None,
    };
    let inspector = inspector_net::Inspector::start(config, core.clone())?;
    let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
    socket.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
    socket.send_to(b"?", socket.local_addr()?)?;
    socket.recv(&mut [0]).context("a queued packet did not arrive")?;
    ensure!(core.report().tally.events(Layer::Net) > 0, "a packet bypassed the queue");
    inspector.finish().map(drop)
}

fn threads(policy: ThreadPolicy) -> Result<()> {
    // `cat` waits on the pipe, and ends when it is closed.
    let (input, keep_waiting) = io::pipe()?;
    let mut waiter = std::process::Command::new("cat");
    waiter.stdin(input);
    let waiter = Launcher::new()?.spawn(waiter, "/".as_ref(), None)?.as_raw();

    let core = Arc::new(Local::start(Scheduler::new(0, Box::new(policy), Vec::new()), drop));
    let config =
        inspector_proc::Config { node: String::new(), roots: Box::new(move || vec![waiter]), sharers: 1 };
    // The inspector makes its first scan even when it is stopped at once.
    let refusals = inspector_proc::Scanner::start(config, core, || ())?.finish();
    drop(keep_waiting);
    ensure!(refusals.is_empty(), "{policy}: {}", refusals.join("; "));
    Ok(())
}

fn tracing() -> Result<()> {
    let when =
        Trigger { op: Some(Op::Reach), target: Some("__libc_start_main".to_owned()), ..Trigger::default() };
    let core = Arc::new(Local::start(
        Scheduler::new(0, Box::new(Dumb), vec![Rule::new(when, Action::Nothing)]),
        drop,
    ));
    let (tracer, launcher, (mut output, writer)) =
        (Tracer::start(core.clone())?, Launcher::new()?, io::pipe()?);
    let mut command = std::process::Command::new("true");
    command.stdout(writer);
    tracer.spawn(Some(""), command, |command| launcher.spawn(command, "/".as_ref(), None))?;
    io::copy(&mut output, &mut io::sink())?;
    let warnings = Vec::from_iter(tracer.finish(false).warnings);
    ensure!(warnings.is_empty(), "{}", warnings.join("; "));
    ensure!(core.report().rules[0].times > 0, "a hardware breakpoint did not fire");
    Ok(())
}
