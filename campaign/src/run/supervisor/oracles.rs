//! Judges a run by the scenario's [oracles](crate::oracle).

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};
use std::process::{Command, ExitStatus};

use anyhow::{Result, anyhow};
use nix::unistd::Pid;

use super::nodes::EXPECTED_FAULT;
use super::{Stop, Supervisor, describe, require_success};
use crate::oracle::{Called, Expected, Look, Vector};
use crate::run::output::Output;
use crate::run::{Log, VIOLATION_LOG};
use crate::signature::RESTART;

const STDERR_LOG: &str = "workload.stderr";
const CALL_LOG: &str = "call";
const LARGEST_CALL: u64 = 1 << 30;
const LEFTOVERS_LOG: &str = "expected.debugfs";

impl Supervisor<'_> {
    /// With the vector's input, and with its two outputs apart.
    pub(super) fn start_vector(&mut self, vector: &Vector, mut command: Command) -> Result<Pid> {
        let (client, mut input) = (self.stage.client(), tempfile::tempfile()?);
        input.write_all(vector.stdin.as_bytes())?;
        input.rewind()?;
        if let Some(call) = &vector.call {
            self.stage.lend(&self.stage.call_file(), call)?;
            command.env("NMZ_CALL", self.stage.call_file());
        }
        let (stdout, stderr) = (self.log_writer(client, "workload")?, self.log_writer(client, STDERR_LOG)?);
        let workload =
            self.stage.spawn(client, command, [input.into(), stdout.into(), stderr.into()], true)?;
        self.awaited.insert(workload, None);
        Ok(workload)
    }

    pub(super) fn judge_leftovers(&mut self) -> Result<(), Stop> {
        let mut transcript = String::new();
        let verdict = std::mem::take(&mut self.oracles.inquiries).into_iter().try_for_each(|inquiry| {
            let outputs =
                inquiry.looks.iter().map(|look| self.look(look, inquiry.expects_absence(), &mut transcript));
            let output = outputs.collect::<Result<Vec<_>, _>>()?.join("\n");
            let name = format!(
                "the output of `{}`",
                Vec::from_iter(inquiry.looks.iter().map(|look| &*look.text)).join("; ")
            );
            inquiry
                .patterns
                .flaw(&output, &name)
                .map_or(Ok(()), |flaw| Err(Stop::objected(LEFTOVERS_LOG, flaw)))
        });
        self.own_logs.push(Log::new(LEFTOVERS_LOG, transcript));
        verdict
    }

    /// Errors are kept apart, since they repeat the names that patterns look for.
    fn look(&mut self, look: &Look, may_fail: bool, transcript: &mut String) -> Result<String, Stop> {
        let silent = || Output::new(LEFTOVERS_LOG, String::new(), |_| ());
        let (stdout, stderr, command) = (silent()?, silent()?, look.command(&self.stage.data_of(&look.node)));
        let streams = [std::process::Stdio::null(), stdout.writer()?.into(), stderr.writer()?.into()];
        let process = self.stage.spawn(self.stage.client(), command, streams, false)?;
        let place = format!("`{}` ({}:{})", look.text, Expected::Leftovers.name(), look.number);
        self.awaited.insert(process, None);
        self.step = (LEFTOVERS_LOG.to_owned(), format!("{place} did not finish"));
        let status = self.await_exit(process)?;
        let (stdout, stderr) = (stdout.finish(), stderr.finish());
        *transcript += &format!("> {}\n{}{}\n", look.text, stderr.text, stdout.text.trim_end());
        // debugfs always prints its version, and always exits 0.
        match stderr.text.lines().find(|line| !line.starts_with("debugfs 1.")) {
            Some(error) if may_fail => Ok(error.to_owned()),
            None if status.success() => Ok(whole(&stdout)?.to_owned()),
            _ => Err(Stop::objected(LEFTOVERS_LOG, format!("{place} failed"))),
        }
    }

    /// For a workload that was not cut off.
    pub(super) fn judge_output(&mut self, status: ExitStatus, logs: &[Log]) -> Result<(), Stop> {
        let log = |name: &str| logs.iter().find(|log| log.name == name);
        let text = |name: &str| log(name).map_or(Ok(""), whole);
        if let Some(vector) = &self.scenario.vector {
            self.judge_vector(vector, status, [text("workload")?, text(STDERR_LOG)?])?;
        }
        if let Some(patterns) = &self.oracles.fault {
            // A node that nmz took down may have had no chance.
            if self.collapses.is_empty() && self.nodes.iter().all(|node| node.downfall.is_none()) {
                let file = Expected::Fault.name();
                return Err(Stop::objected("workload", format!("nothing crashed, though {file} expects it")));
            }
            let next_life = format!("{RESTART} after {EXPECTED_FAULT}");
            for (name, status) in &self.collapses {
                if name == "workload" && self.collapses.len() > 1 {
                    return require_success(name, *status);
                }
                let ending = log(name).and_then(|log| log.text.split(&next_life).next()).unwrap_or_default();
                if let Some(flaw) = patterns.flaw(ending, "its output") {
                    return Err(Stop::objected(name, format!("{name} {}, but {flaw}", describe(*status))));
                }
            }
        }
        let Some(patterns) = &self.oracles.output else { return Ok(()) };
        let output = Vec::from_iter(text("workload")?.lines().chain(text("check")?.lines())).join("\n");
        patterns.flaw(&output, "the output").map_or(Ok(()), |flaw| Err(Stop::objected("workload", flaw)))
    }

    fn judge_vector(
        &mut self,
        vector: &Vector,
        status: ExitStatus,
        [stdout, stderr]: [&str; 2],
    ) -> Result<(), Stop> {
        let ending = format!("workload {} where rc is {}", describe(status), vector.rc);
        let (mut flaws, mut diffs) =
            (Vec::from_iter((!vector.accepts(status)).then_some(ending)), String::new());
        for (name, stream, text) in [("stdout", &vector.stdout, stdout), ("stderr", &vector.stderr, stderr)] {
            if !stream.accepts(text)? {
                flaws.push(format!("{name} is not as expected"));
                diffs += &stream.diff(name, text);
            }
        }
        if vector.call.is_some() {
            let Called { error, flaws: mut differences, state } = self.read_call()?;
            error.map_or(Ok(()), |error| Err(anyhow!(error)))?;
            diffs.extend(differences.iter().map(|difference| format!("{difference}\n")));
            differences.truncate(1);
            flaws.splice(..0, differences);
            self.own_logs.push(Log::new(CALL_LOG, state));
        }
        self.own_logs.push(Log::new(VIOLATION_LOG, diffs));
        if flaws.is_empty() { Ok(()) } else { Err(Stop::objected(VIOLATION_LOG, flaws.join(", and "))) }
    }

    fn read_call(&self) -> Result<Called> {
        let file = BufReader::new(File::open(self.stage.call_file())?.take(LARGEST_CALL));
        let cut_off =
            |_| Called { flaws: vec!["the function did not return".to_owned()], ..Called::default() };
        Ok(serde_json::from_reader(file).unwrap_or_else(cut_off))
    }
}

fn whole(log: &Log) -> Result<&str> {
    match log.is_abridged() {
        true => {
            Err(anyhow!("{}.log is over the 16 MiB that can be compared with what is expected", log.name))
        }
        false => Ok(&log.text),
    }
}
