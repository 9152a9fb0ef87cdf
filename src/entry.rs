//! What all four programs do around their work.

use std::io::Write;
use std::process::{self, ExitCode};

use anyhow::Result;
use clap::Parser;

/// Bad usage, or a fault of nmz or the machine.
pub const ERROR: u8 = 2;

pub fn main<Arguments: Parser>(execute: fn(Arguments) -> Result<u8>) -> ExitCode {
    let arguments = Arguments::parse();
    let program = Arguments::command().get_name().to_owned();
    // fuser warns of every request that it answers with "not implemented", which is routine.
    // ureq would trace the bytes of a request, with its token.
    let filter = std::env::var("NMZ_LOG").unwrap_or_default();
    env_logger::Builder::new()
        .parse_filters(&format!("info,{filter},fuser=error,ureq=error"))
        .format(move |out, record| match record.level() {
            log::Level::Error => writeln!(out, "{program}: error: {}", record.args()),
            log::Level::Warn => writeln!(out, "{program}: warning: {}", record.args()),
            _ => writeln!(out, "{program}: {}", record.args()),
        })
        .init();

    // An inspector that lost a thread would leave the program waiting, and then blame it for a hang.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        process::exit(ERROR.into());
    }));
    exit_code(execute(arguments)).into()
}

pub fn exit_code(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        log::error!("{error:#}");
        ERROR
    })
}
