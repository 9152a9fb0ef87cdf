//! Rules read out in English.

use std::fmt::{Display, Formatter, Result};

use crate::duration::brief;
use crate::message::BYTES;
use crate::words::ordinal;
use crate::{Action, Blow, Crash, Layer, Op, Rule, Span, Strike, Trigger, Way};

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let when = &self.when;
        let (held, moment) = if when.done { ("the reply to ", "after") } else { ("", "at") };
        let damage = if when.op == Some(Op::Fsync) { ", losing its unsynced data" } else { "" };
        if let Some(strike) = self.as_strike() {
            let Some(hold) = self.hold else {
                return strike.describe(f, &format!(" {moment} {when}"), self.until.as_ref());
            };
            write!(f, "hold {held}{when} for {}, and then ", brief(hold.0))?;
            return strike.describe(f, "", self.until.as_ref());
        }
        match (&self.action, &self.until) {
            (Action::Hold(time), Some(until)) => {
                write!(f, "hold {held}{when} until {until}, at most {}", brief(*time))
            }
            (Action::Hold(time), None) => write!(f, "hold {held}{when} for {}", brief(*time)),
            (Action::Accept, _) => write!(f, "let {when} pass"),
            (Action::IoError, _) => write!(f, "fail {when} with an I/O error{damage}"),
            (Action::Fail(error), _) => write!(f, "fail {when} with {error}{damage}"),
            (Action::ShortWrite, _) => write!(f, "cut {when} short"),
            (Action::Drop, _) => write!(f, "drop {when}"),
            (Action::Duplicate, _) => write!(f, "duplicate {when}"),
            (Action::Reset, _) => write!(f, "reset the connection at {when}"),
            (Action::Raise(class), _) => write!(f, "raise {class} at {when}"),
            (Action::Demote, _) => write!(f, "put the thread behind all others at {when}"),
            (Action::Schedule(policy), _) => write!(f, "reschedule ({policy}) at {when}"),
            (Action::Shell(command), _) => write!(f, "run `{command}` at {when}"),
            _ => write!(f, "count {when}"),
        }
    }
}

impl Rule {
    pub fn list(rules: &[Self]) -> String {
        Vec::from_iter(rules.iter().map(Self::to_string)).join("; ")
    }
}

impl Display for Strike {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        self.describe(f, "", None)
    }
}

impl Strike {
    fn describe(&self, f: &mut Formatter<'_>, moment: &str, until: Option<&Trigger>) -> Result {
        let named = self.on.as_ref().map(ToString::to_string);
        let on = named.as_deref().unwrap_or("the node");
        match &self.blow {
            Blow::Crash(Crash::Kill) => write!(f, "kill {on}{moment}")?,
            Blow::Crash(Crash::PowerLoss(keep)) => {
                let of = named.map(|names| format!(" of {names}")).unwrap_or_default();
                write!(f, "cut the power{of}{moment}, keeping {}", keep.describe())?;
            }
            Blow::Pause => write!(f, "pause {on}{moment}")?,
            Blow::Partition { from, way, reject } => {
                let from = from.as_ref().map_or("the other nodes".to_owned(), ToString::to_string);
                match way {
                    None => write!(f, "cut {on} off from {from}")?,
                    Some(Way::Out) => write!(f, "cut the way from {on} to {from}")?,
                    Some(Way::In) => write!(f, "cut the way from {from} to {on}")?,
                }
                write!(f, "{moment}{}", if *reject { ", rejecting packets" } else { "" })?;
            }
            Blow::Heal => write!(f, "heal all partitions{moment}")?,
            Blow::Resume => write!(f, "resume {}{moment}", named.as_deref().unwrap_or("all nodes"))?,
        }
        match (self.span, until) {
            (Span::For(time), Some(until)) => write!(f, ", until {until}, at most {}", brief(time)),
            (Span::For(time), None) => write!(f, ", for {}", brief(time)),
            (_, Some(until)) => write!(f, ", until {until}"),
            (_, None) => Ok(()),
        }
    }
}

impl Display for Trigger {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let phase = if self.boot { "start-up" } else { "the workload" };
        if let Some(time) = self.alarm() {
            return write!(f, "{} into {phase}", brief(time));
        }
        if self.op == Some(Op::End) {
            let node = self.node.as_ref().map(|node| format!(" for {node}")).unwrap_or_default();
            return write!(f, "the workload's end{node}");
        }
        if self.op == Some(Op::Idle) {
            return f.write_str("no other thread can go on");
        }
        let message = self.message.as_ref().map(|message| format!("\"{message}\""));
        let described = match self.message.as_ref().map(ToString::to_string).unwrap_or_default() {
            size if size.ends_with(BYTES) => format!("send of {size}"),
            word => format!("{word} message"),
        };
        let noun = match self.op {
            Some(Op::Line) if message.is_some() => "concurrent arrival",
            Some(Op::Reach | Op::Line) => "arrival",
            Some(Op::Send) if message.is_some() => &described,
            Some(Op::Threads) => "thread scan",
            Some(Op::Log) => "log line",
            Some(op) => op.name(),
            None if self.log.is_some() => "log line",
            None => "event",
        };
        let owner = self.node.as_ref().map_or("the".to_owned(), |node| format!("{node}'s"));
        let is_thread = self.op.is_some_and(|op| op.stops_thread() || op.layer() == Layer::App);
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
            Some(Op::Reach | Op::Line) => "at",
            Some(Op::Return) => "from",
            Some(_) => "of",
            None => "on",
        };
        let qualifiers = [
            ("by", sender.map(|node| node.to_string())),
            (preposition, self.target.clone().filter(|target| !target.is_empty())),
            (preposition, self.path.as_ref().map(|path| path.to_string())),
            (
                if is_thread { "in thread" } else { "from" },
                self.caller.as_ref().map(|caller| caller.to_string()).filter(|caller| !caller.is_empty()),
            ),
            ("to", self.to.as_ref().map(|to| to.to_string())),
            ("on port", self.port.map(|port| port.to_string())),
            ("over", self.protocol.map(|protocol| protocol.name().to_uppercase())),
            ("matching", self.log.as_ref().map(|log| format!("/{}/", log.as_str()))),
            ("saying", message.filter(|_| !matches!(self.op, Some(Op::Send | Op::Line)))),
            ("during", self.boot.then(|| phase.to_owned())),
            ("after", self.after.map(|after| brief(after.0))),
            (
                "while",
                self.while_held.as_ref().map(|held| format!("{held} is held").replace("every ", "any ")),
            ),
            (
                "while",
                self.while_unsynced.as_ref().map(|path| {
                    format!("{path} is unsynced").replacen(
                        "* is",
                        "anything is",
                        usize::from(path.to_string() == "*"),
                    )
                }),
            ),
        ];
        for (word, value) in qualifiers {
            if let Some(value) = value {
                write!(f, " {word} {value}")?;
            }
        }
        Ok(())
    }
}
