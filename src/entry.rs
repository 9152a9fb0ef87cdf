//! What all four programs do around their work.

use std::fs::File;
use std::io::Write;
use std::process::{self, ExitCode};
use std::sync::OnceLock;

use anyhow::Result;
use clap::Parser;
use clap::error::ErrorKind;

/// Bad usage, or a fault of nmz or the machine.
pub const ERROR: u8 = 2;

static LOG_FILE: OnceLock<File> = OnceLock::new();

pub fn main<Arguments: Parser>(execute: fn(Arguments) -> Result<u8>) -> ExitCode {
    if has_stray_url() {
        Arguments::command().error(ErrorKind::UnknownArgument, "a store's URL goes after --store").exit();
    }
    let arguments = Arguments::parse();
    let program = Arguments::command().get_name().to_owned();
    // fuser warns of every request that it answers with "not implemented", which is routine.
    // ureq would trace the bytes of a request, with its token.
    let filter = std::env::var("NMZ_LOG").unwrap_or_default();
    let level =
        if std::env::var_os("NMZ_DEBUG").is_some_and(|value| !value.is_empty()) { "debug" } else { "info" };
    env_logger::Builder::new()
        .parse_filters(&format!("{level},{filter},fuser=error,ureq=error"))
        .format(move |out, record| {
            let line = match record.level() {
                log::Level::Error => format!("{program}: error: {}\n", record.args()),
                log::Level::Warn => format!("{program}: warning: {}\n", record.args()),
                _ => format!("{program}: {}\n", record.args()),
            };
            out.write_all(line.as_bytes())?;
            // A copy that cannot be written must not cost the original.
            let _ = LOG_FILE.get().map(|mut file| file.write_all(line.as_bytes()));
            Ok(())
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

pub fn copy_log_to(file: File) {
    LOG_FILE.get_or_init(|| file);
}

/// Any other complaint would quote it, with its password.
fn has_stray_url() -> bool {
    let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let words = Vec::from_iter(words.take_while(|word| word != "--"));
    words.get(1).is_some_and(|command| command != "merge")
        && words
            .windows(2)
            .any(|pair| pair[0] != "--store" && pair[1].starts_with("mongodb") && pair[1].contains("://"))
}

pub fn exit_code(result: Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        log::error!("{error:#}");
        ERROR
    })
}
