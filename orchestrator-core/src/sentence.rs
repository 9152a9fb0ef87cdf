//! Rules read out in English.

use std::fmt::{Display, Formatter, Result};

use crate::duration::brief;
use crate::words::ordinal;
use crate::{Action, Keep, Layer, Op, Rule, Trigger};

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let when = &self.when;
        let (held, moment) = if when.done { ("the reply to ", "after") } else { ("", "at") };
        let damage = if when.op == Some(Op::Fsync) { ", losing its unsynced data" } else { "" };
        match (&self.action, &self.until) {
            (Action::Hold(time), Some(until)) => {
                write!(f, "hold {held}{when} until {until}, at most {}", brief(*time))
            }
            (Action::Hold(time), None) => write!(f, "hold {held}{when} for {}", brief(*time)),
            (Action::Accept, _) => write!(f, "let {when} pass"),
            (Action::IoError, _) => write!(f, "fail {when} with an I/O error{damage}"),
            (Action::Fail(error), _) => write!(f, "fail {when} with {error}{damage}"),
            (Action::ShortWrite, _) => write!(f, "cut {when} short"),
            (Action::Kill, _) => write!(f, "kill the node {moment} {when}"),
            (Action::PowerLoss, _) => {
                write!(
                    f,
                    "cut the power {moment} {when}, keeping {}",
                    self.keep.unwrap_or(Keep::NONE).describe()
                )
            }
            (Action::Drop, _) => write!(f, "drop {when}"),
            (Action::Schedule(policy), _) => write!(f, "reschedule ({policy}) at {when}"),
            (Action::Shell(command), _) => write!(f, "run `{command}` at {when}"),
            (Action::Nothing, _) => write!(f, "count {when}"),
        }
    }
}

impl Display for Trigger {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        if self.op == Some(Op::End) {
            let node = self.node.as_ref().map(|node| format!(" for {}", node.0)).unwrap_or_default();
            return write!(f, "the workload's end{node}");
        }
        let noun = match self.op {
            Some(Op::Threads) => "thread scan",
            Some(Op::Log) => "log line",
            Some(op) => op.name(),
            None if self.log.is_some() => "log line",
            None => "event",
        };
        let owner = self.node.as_ref().map_or("the".to_owned(), |node| format!("{}'s", node.0));
        let mut sender = None;
        match self.occurrences().into_inner() {
            (1, u64::MAX) => {
                sender = self.node.as_ref();
                write!(f, "every {noun}")?;
            }
            (first, last) if first == last => write!(f, "{owner} {} {noun}", ordinal(first))?,
            (first, last) => write!(f, "{owner} {} to {} {noun}", ordinal(first), ordinal(last))?,
        }

        let preposition = match self.op {
            Some(op) if op == Op::Write || op.layer() == Layer::Net => "to",
            Some(_) => "of",
            None => "on",
        };
        let qualifiers = [
            ("by", sender.map(|node| node.0.to_string())),
            (preposition, self.target.clone().filter(|target| !target.is_empty())),
            (preposition, self.path.as_ref().map(|path| path.0.to_string())),
            ("from", self.caller.as_ref().map(|caller| caller.0.to_string())),
            ("to", self.to.as_ref().map(|to| to.0.to_string())),
            ("on port", self.port.map(|port| port.to_string())),
            ("matching", self.log.as_ref().map(|log| format!("/{}/", log.as_str()))),
            ("during", self.boot.then(|| "start-up".to_owned())),
        ];
        for (word, value) in qualifiers {
            if let Some(value) = value {
                write!(f, " {word} {value}")?;
            }
        }
        Ok(())
    }
}
