//! How a replay and a shrinking read.

use std::fmt::{self, Write};
use std::path::Path;

use campaign::{Divergence, Fidelity, Rate, Scenario, Shrunk};
use history::RunId;
use orchestrator_core::Names;
use orchestrator_core::duration::brief;
use orchestrator_core::words::{count, ordinal};
use serde_json::{Value, json};

use super::{command, harmless, quote};

pub fn describe_fidelity(text: &mut String, fidelity: &Fidelity, scenario: &Scenario) -> fmt::Result {
    let Fidelity {
        rate,
        in_order,
        fired: Some([fewest, most]),
        divergence,
        other_failure,
        stand_ins,
        loosened,
    } = fidelity
    else {
        return Ok(());
    };
    for (number, rule) in loosened {
        writeln!(text, "rule {number} names what these runs lack, and was loosened: {rule}")?;
    }
    if let Some(leader) = scenario.leader.as_ref().filter(|_| !stand_ins.is_empty()) {
        writeln!(text, "the leader's part went from {} to {}", leader.node, Names::from_iter(stand_ins))?;
    }
    let rules = count(scenario.rules.len() as u64, "rule");
    match fewest == most {
        true => writeln!(text, "{most} of {rules} fired")?,
        false => writeln!(text, "{fewest} to {most} of {rules} fired")?,
    }
    if let Some(Divergence { attempt, number, rule, cause }) = divergence {
        writeln!(text, "the {} run first diverged at rule {number} ({rule}): {cause}", ordinal(*attempt))?;
    }
    writeln!(text, "the failure came back in {} of {}: {rate}", rate.failed, count(rate.runs, "run"))?;
    if let Some((other, wanted)) = other_failure.as_ref().zip(scenario.signature.as_ref()) {
        return writeln!(text, "it failed differently: `{other}`, where the file has `{wanted}`");
    }
    match in_order.runs {
        _ if rate.failed > 0 || scenario.rules.is_empty() => Ok(()),
        0 => writeln!(text, "the order no longer happens, so these runs do not show that the bug is fixed"),
        _ if !loosened.is_empty() => {
            writeln!(text, "the bug did not happen, but a loosened rule may have met another event")
        }
        runs => writeln!(text, "the order happened in {}, and the bug did not", count(runs, "run")),
    }
}

fn rate_json(rate: Rate) -> Value {
    json!({"failed": rate.failed, "runs": rate.runs, "interval": rate.interval()})
}

pub fn fidelity_json(fidelity: &Fidelity, scenario: &Scenario) -> Value {
    let divergence =
        |found: &Divergence| json!({"attempt": found.attempt, "rule": found.number, "cause": found.cause});
    json!({
        "rate": rate_json(fidelity.rate),
        "in_order": fidelity.in_order.runs,
        "rules": scenario.rules.len(),
        "fired": fidelity.fired,
        "divergence": fidelity.divergence.as_ref().map(divergence),
    })
}

pub fn describe_shrunk(
    shrunk: &Shrunk,
    original: &Scenario,
    file: &Path,
    run: Option<RunId>,
) -> Result<String, fmt::Error> {
    let Shrunk { rules, with_rules, without, .. } = shrunk;
    let (mut text, before) = (String::new(), count(original.rules.len() as u64, "rule"));
    let rates = |them| {
        format!(
            "fails {} of {} runs with {them}, {} of {} without",
            with_rules.failed, with_rules.runs, without.failed, without.runs
        )
    };
    match rules.len() {
        0 => writeln!(
            text,
            "no rule is needed: it fails {} of {} runs by itself",
            with_rules.failed, with_rules.runs
        )?,
        left if shrunk.is_cut_short => {
            writeln!(text, "stopped early, with {left} of {before} left ({}):", rates("them"))?;
        }
        more if more > original.rules.len() => {
            writeln!(text, "{more} rules make it dependable, where it had {before} ({}):", rates("them"))?;
        }
        1 => writeln!(text, "1 of {before} is needed ({}):", rates("it"))?,
        needed => writeln!(text, "{needed} of {before} are needed ({}):", rates("them"))?,
    }
    (1..)
        .zip(rules)
        .try_for_each(|(number, rule)| writeln!(text, "  {number}. {}", harmless(&rule.to_string())))?;
    shrunk.leader.iter().try_for_each(|leader| writeln!(text, "  where {leader} is whichever node leads"))?;
    writeln!(text, "{}", harmless(&shrunk.reason))?;
    text.extend(shrunk.witness.as_ref().map(quote));
    writeln!(text, "  replay: {}", command("replay", file))?;
    run.iter()
        .try_for_each(|run| writeln!(text, "  stored as run {run}, for `nmz show` and `nmz report`"))?;
    writeln!(text, "\n{} in {}", count(shrunk.runs, "run"), brief(shrunk.elapsed))?;
    Ok(text)
}

pub fn shrunk_json(shrunk: &Shrunk, file: &Path, run: Option<RunId>) -> Value {
    json!({
        "rules": Value::from_iter(shrunk.rules.iter().map(ToString::to_string)),
        "with_rules": rate_json(shrunk.with_rules),
        "without": rate_json(shrunk.without),
        "complete": !shrunk.is_cut_short,
        "reason": shrunk.reason,
        "file": file.to_string_lossy(),
        "run": run.map(|run| run.to_string()),
        "runs": shrunk.runs,
        "seconds": shrunk.elapsed.as_secs_f64(),
    })
}
