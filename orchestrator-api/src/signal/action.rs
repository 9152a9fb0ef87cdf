//! The core's outcomes as Namazu's actions.

use nix::libc::{SCHED_BATCH, SCHED_DEADLINE, SCHED_FLAG_RESET_ON_FORK, SCHED_OTHER, SCHED_RR};
use orchestrator_core::{Outcome, Scheduling};
use serde_json::{Map, Value, json};

use super::{Signal, native, new_uuid};

impl Signal {
    /// What Namazu has no action for, such as a short write, lets the event proceed.
    pub(crate) fn action(&self, outcome: &Outcome, held: bool) -> Value {
        let (class, option) = match outcome {
            _ if !self.is_answered() => return action("NopAction", &self.entity, json!({})),
            _ if self.is_thread_set() => ("ProcSetSchedAction", json!({ "attrs": self.attributes(outcome) })),
            Outcome::Fail(_) => ("FilesystemFaultAction", json!({})),
            Outcome::Drop | Outcome::Reset => ("PacketFaultAction", json!({})),
            _ => ("EventAcceptanceAction", json!({})),
        };
        let mut action = action(class, &self.entity, option);
        action["event_uuid"] = self.uuid().into();
        if self.is_native() {
            action[native::KEY] = json!(native::Reply { outcome: outcome.clone(), held });
        }
        action
    }

    fn attributes(&self, outcome: &Outcome) -> Map<String, Value> {
        let Outcome::Schedule(assigned) = outcome else { return Map::new() };
        let assigned = assigned.iter().copied().chain(std::iter::repeat(Scheduling::Own));
        self.threads().into_iter().map(str::to_owned).zip(assigned.map(attributes)).collect()
    }
}

/// The record of a command that the orchestrator ran by itself.
pub fn shell_action(command: &str) -> Value {
    let option = json!({ "command": command, "comments": { "comment": "injected by the random explorer" } });
    action("ShellAction", "_namazu_shell_action_entity", option)
}

fn action(class: &str, entity: &str, option: Value) -> Value {
    json!({ "class": class, "entity": entity, "option": option, "type": "action", "uuid": new_uuid() })
}

fn attributes(scheduling: Scheduling) -> Value {
    let (policy, nice, priority, [runtime, period]) = match scheduling {
        Scheduling::Own => (SCHED_OTHER, 0, 0, [0; 2]),
        Scheduling::Ordinary { nice } => (SCHED_OTHER, nice, 0, [0; 2]),
        Scheduling::Batch { nice } => (SCHED_BATCH, nice, 0, [0; 2]),
        Scheduling::RoundRobin { priority } => (SCHED_RR, 0, priority, [0; 2]),
        Scheduling::Deadline { runtime, period } => {
            (SCHED_DEADLINE, 0, 0, [runtime, period].map(|time| time.as_nanos() as u64))
        }
    };
    let flags = if policy == SCHED_DEADLINE { SCHED_FLAG_RESET_ON_FORK } else { 0 };
    json!({
        "Policy": policy, "Flags": flags, "Nice": nice, "Priority": priority,
        "Runtime": runtime, "Deadline": period, "Period": period,
    })
}
