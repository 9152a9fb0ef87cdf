//! How a campaign reads: the progress bar, the findings, the summary and its JSON.

pub mod junit;
pub mod replays;
pub mod runs;
pub mod shards;
pub mod tests;

use std::fmt::{self, Write};
use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use campaign::control::Account;
use campaign::{FAILURE_FILE, Fidelity, Finding, Log, Observer, Scenario, Summary};
use indicatif::{ProgressBar, ProgressStyle};
use orchestrator_core::Layer;
use orchestrator_core::duration::brief;
use orchestrator_core::words::count;
use serde_json::{Value, json};

/// Where there is no terminal for a bar, a line is logged this often.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const WATCHING_SLOWS: &str =
    "Its functions were watched, which slows them. --only fs,net,proc shows if it passes without.";
const SHOWN_FINDINGS: usize = 3;
const SHOWN_BUGS: usize = 20;
const SHOWN_LOSSES: usize = 12;

pub struct Progress {
    bar: ProgressBar,
    last_line: Mutex<Instant>,
}

impl Progress {
    pub fn new(runs: Option<u64>) -> Self {
        let (bar, template) = match runs {
            Some(runs) => (ProgressBar::new(runs), "{elapsed:>4} [{bar:30}] {pos}/{len} runs{msg}"),
            None => (ProgressBar::no_length(), "{elapsed:>4} {spinner} {pos} runs{msg}"),
        };
        bar.set_style(
            ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> "),
        );
        if io::stderr().is_terminal() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self { bar, last_line: Mutex::new(Instant::now()) }
    }

    /// On standard output, above the bar. A reader that has gone stops no test.
    pub fn print(&self, text: &str) {
        self.bar.suspend(|| drop(io::Write::write_all(&mut anstream::stdout().lock(), text.as_bytes())));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

impl Observer for Progress {
    fn progress(&self, runs: u64, status: &str) {
        self.bar.set_position(runs);
        self.bar.set_message(format!(", {status}"));
        let mut last_line = self.last_line.lock().expect("a panic ends the process");
        if self.bar.is_hidden() && last_line.elapsed() >= LINE_INTERVAL {
            *last_line = Instant::now();
            log::info!("{} so far, {status}", count(runs, "run"));
        }
    }

    fn notice(&self, text: &str, log: Option<&Log>) {
        let output = log.map(|log| format!("\n{}", quote(log))).unwrap_or_default();
        self.bar.suspend(|| log::warn!("{text}{}", output.trim_end()));
    }
}

/// A line of the program's, without the control characters that could drive a terminal, or what XML forbids.
pub fn harmless(line: &str) -> String {
    line.replace(|c: char| (c.is_control() && c != '\t') || matches!(c, '\u{fffe}' | '\u{ffff}'), "·")
}

fn quote(log: &Log) -> String {
    let lines = log.text.lines().map(harmless);
    lines.fold(format!("  {}.log ends:\n", log.name), |text, line| text + "    " + line.as_str() + "\n")
}

/// How to call this program, which may be the user's own, on a failure file.
fn command(verb: &str, file: &Path) -> String {
    let program = std::env::args_os().next().unwrap_or_default();
    let program = if Path::new(&program).ends_with("nmz") { Path::new("nmz") } else { Path::new(&program) };
    shlex::try_join([&*program.to_string_lossy(), verb, &file.to_string_lossy()])
        .expect("a path holds no NUL")
}

/// A replay has a `fidelity`.
pub fn describe(
    summary: &Summary,
    scenario: &Scenario,
    seed: u64,
    fidelity: Option<&Fidelity>,
) -> Result<String, fmt::Error> {
    let mut text = String::new();
    if summary.broken {
        describe_broken(&mut text, summary, scenario)?;
        return Ok(text);
    }
    describe_bugs(&mut text, summary, fidelity.is_some())?;
    summary.errors.iter().take(SHOWN_FINDINGS).try_for_each(|error| describe_finding(&mut text, error))?;
    if summary.errors.len() > SHOWN_FINDINGS {
        writeln!(text, "and {} more could not be judged\n", summary.errors.len() - SHOWN_FINDINGS)?;
    }

    write!(text, "{} in {}: ", count(summary.runs(), "run"), brief(summary.elapsed))?;
    write!(text, "{} passed, {} failed", summary.passed, summary.failures.len())?;
    if !summary.errors.is_empty() {
        write!(text, ", {}", count(summary.errors.len() as u64, "error"))?;
    }
    writeln!(text, " (seed {seed})\n{}", summary.tally)?;
    if let Some(fidelity) = fidelity {
        replays::describe_fidelity(&mut text, fidelity, scenario)?;
    }
    let is_undisturbed = |failure: &Finding| failure.rules.1 == 0;
    if scenario.layers().any(|layer| layer == Layer::App) && summary.failures.iter().any(is_undisturbed) {
        writeln!(text, "{WATCHING_SLOWS}")?;
    }
    if summary.exhausted {
        writeln!(
            text,
            "stopped here: each fault has been tried at each file operation where it makes a difference"
        )?;
    }
    if summary.passed > 0 || !summary.failures.is_empty() {
        describe_silence(&mut text, summary, scenario)?;
    }
    Ok(text)
}

/// Of each signature, the failure with the fewest rules is shown.
fn describe_bugs(text: &mut String, summary: &Summary, is_replay: bool) -> fmt::Result {
    let bugs = summary.bugs();
    let plainest =
        Vec::from_iter(bugs.iter().filter_map(|bug| bug.iter().min_by_key(|failure| failure.rules.1)));
    plainest.iter().take(SHOWN_FINDINGS).try_for_each(|failure| describe_finding(text, failure))?;
    if summary.failures.len() < 2 || (is_replay && bugs.len() < 2) {
        return Ok(());
    }
    writeln!(text, "{} failures read as {}:", summary.failures.len(), count(bugs.len() as u64, "bug"))?;
    for (bug, failure) in bugs.iter().zip(plainest).take(SHOWN_BUGS) {
        let signature = failure.signature.as_deref().unwrap_or_default();
        writeln!(text, "{:6} like {}: {signature}", bug.len(), name_of(failure))?;
    }
    if bugs.len() > SHOWN_BUGS {
        writeln!(text, "    and {} more", bugs.len() - SHOWN_BUGS)?;
    }
    writeln!(text)
}

fn name_of(finding: &Finding) -> String {
    finding.run.map_or(format!("attempt {}", finding.attempt), |run| format!("run {run}"))
}

fn describe_finding(text: &mut String, finding: &Finding) -> fmt::Result {
    let failed = finding.signature.is_some();
    let verb = if failed { "failed" } else { "could not be judged" };
    writeln!(
        text,
        "{} {verb} after {}: {}",
        name_of(finding),
        brief(finding.after),
        tests::harmless_lines(&finding.reason)
    )?;
    describe_evidence(text, finding, finding.witness.as_ref())?;
    writeln!(text)
}

fn describe_evidence(text: &mut String, finding: &Finding, witness: Option<&Log>) -> fmt::Result {
    let (failed, (rules, total)) = (finding.signature.is_some(), &finding.rules);
    if failed {
        if !rules.is_empty() {
            writeln!(text, "  what nmz did:")?;
        } else if finding.faults.is_empty() {
            writeln!(text, "  nothing was disturbed in this run")?;
        }
        for (number, rule) in (1..).zip(rules) {
            writeln!(text, "    {number}. {}", harmless(&rule.to_string()))?;
        }
        if *total > rules.len() {
            writeln!(text, "    and {} more", total - rules.len())?;
        }
    }
    // One crash and its restart are told by the rule.
    if finding.faults.len() > 2 || rules.is_empty() || rules.iter().any(|rule| rule.on.is_some()) {
        text.extend(finding.faults.first().map(|_| "  faults.log begins:\n"));
        finding.faults.iter().try_for_each(|line| writeln!(text, "  {line}"))?;
    }
    let losses: Vec<String> = finding.crashes.iter().flat_map(Account::lines).collect();
    losses.iter().take(SHOWN_LOSSES).try_for_each(|line| writeln!(text, "  {}", harmless(line)))?;
    if losses.len() > SHOWN_LOSSES {
        writeln!(text, "    and more, in losses.log")?;
    }
    text.extend(witness.map(quote));
    if failed {
        writeln!(text, "  logs:   {}", finding.folder.display())?;
        writeln!(text, "  replay: {}", command("replay", &finding.folder.join(FAILURE_FILE)))?;
    }
    if failed && !rules.is_empty() {
        writeln!(text, "  shrink: {}", command("shrink", &finding.folder.join(FAILURE_FILE)))?;
    }
    Ok(())
}

fn describe_broken(text: &mut String, summary: &Summary, scenario: &Scenario) -> fmt::Result {
    let Some(last) = summary.failures.last() else { return Ok(()) };
    let runs = summary.failures.len();
    writeln!(
        text,
        "this is broken, not flaky: it failed {runs} undisturbed runs in a row. The last time, {}",
        harmless(&last.reason)
    )?;
    if let Some(log) = &last.witness {
        writeln!(text, "{}  logs: {}", quote(log), last.folder.display())?;
    }
    if scenario.layers().any(|layer| layer == Layer::App) && !scenario.traces_python_unasked() {
        writeln!(text, "{WATCHING_SLOWS}")?;
    }
    if scenario.is_bare() && !scenario.host_network {
        writeln!(
            text,
            "It runs in a private network that reaches nothing outside. If it needs more, pass --host-network."
        )?;
    }
    Ok(())
}

fn describe_silence(text: &mut String, summary: &Summary, scenario: &Scenario) -> fmt::Result {
    for layer in scenario.layers().filter(|layer| summary.tally.events(*layer) == 0) {
        let why = match (layer, scenario.is_bare()) {
            (Layer::Fs, true) => "only $TMPDIR and folders named with --dir are inspected",
            (Layer::Fs, false) => "only each node's $NMZ_DATA is inspected",
            (Layer::Net, true) => "nothing was sent over loopback",
            (Layer::Net, false) => "only packets between hosts are inspected",
            (Layer::App, _) if scenario.java.is_some() => {
                "no chosen method ran in start-up or the workload, or the command replaces JAVA_TOOL_OPTIONS"
            }
            (Layer::App, _) if scenario.traces_python_unasked() => {
                "no line below this folder was seen to run beside another thread"
            }
            (Layer::App, _) => {
                "no chosen function ran, and no chosen line beside another thread. It takes Python 3.11, no -E, -I or -S, \
                 and a command that keeps what PYTHONPATH holds"
            }
            _ => "the program ended before its threads were scanned",
        };
        writeln!(text, "no {layer} events: {why}")?;
    }
    if summary.disturbed_runs == 0 {
        return if summary.failures.is_empty() {
            writeln!(text, "no rule or policy applied: up to three runs without them come first")
        } else {
            Ok(())
        };
    }
    for rule in summary.idle_rules.iter().take(10) {
        writeln!(text, "this rule never fired: {rule}")?;
    }
    if summary.idle_rules.len() > 10 {
        writeln!(text, "nor did {} more", summary.idle_rules.len() - 10)?;
    }
    Ok(())
}

pub fn losses_json(accounts: &[Account]) -> Value {
    let of_node = |account: &Account| -> Vec<Value> {
        let mut losses: Vec<Value> = account.losses.listed.iter().map(|loss| json!(loss)).collect();
        losses.iter_mut().for_each(|loss| loss["node"] = account.node.as_str().into());
        losses
    };
    accounts.iter().flat_map(of_node).collect()
}

pub fn json(summary: &Summary, seed: u64) -> Value {
    let finding = |finding: &Finding| json!({"run": finding.run.map(|run| run.to_string()), "attempt": finding.attempt, "reason": finding.reason});
    let failure = |failure: &Finding| {
        let mut object = finding(failure);
        object["file"] = failure.folder.join(FAILURE_FILE).to_string_lossy().into();
        object["signature"] = json!(failure.signature);
        object["lost"] = losses_json(&failure.crashes);
        object
    };
    let events = |layer| summary.tally.events(layer);
    json!({
        "runs": summary.runs(),
        "passed": summary.passed,
        "failed": summary.failures.len(),
        "bugs": summary.bugs().len(),
        "errors": summary.errors.len(),
        "broken": summary.broken,
        "exhausted": summary.exhausted,
        "seconds": summary.elapsed.as_secs_f64(),
        "cpu_seconds": summary.cpu.as_secs_f64(),
        "seed": seed,
        "events": {"fs": events(Layer::Fs), "net": events(Layer::Net), "proc": events(Layer::Proc), "app": events(Layer::App)},
        "failures": summary.failures.iter().map(failure).collect::<Value>(),
        "error_runs": summary.errors.iter().map(finding).collect::<Value>(),
    })
}
