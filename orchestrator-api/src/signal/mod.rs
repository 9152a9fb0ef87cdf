//! Namazu's events, which are JSON objects, and what they mean to the core.

mod action;
pub mod native;
mod packet;

use std::sync::LazyLock;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use orchestrator_core::{Detail, Event, Layer, Op, stable_path};
use serde_json::{Value, json};
use uuid::Uuid;

pub use self::action::shell_action;
use self::packet::Packet;

/// Of an entity, a uuid or a target, in bytes. The server keeps these.
const LONGEST_NAME: usize = 4096;
/// What Namazu's syslog inspector calls itself in every body, whatever it was named.
const NAMELESS: &str = "_namazu_invalid_entity_id";
const HINT: &str = " [hint ";
/// Half of this machine, as the thread inspector takes. An event does not tell of its own.
static MILLICORES: LazyLock<u32> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| cores.get() as u32) * 500);

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Filesystem,
    Packet,
    ProcSet,
    Log,
    Function,
    Nop,
}

/// An event in Namazu's form. It has a class, a uuid and an entity, and its options are taken as they come.
pub struct Signal {
    json: Value,
    class: Class,
    entity: String,
}

impl Signal {
    /// `poster` is the entity that the URL names.
    pub(crate) fn parse(body: &[u8], poster: &str) -> Result<Self> {
        match serde_json::from_slice(body) {
            Ok(json) => Self::new(json, poster),
            Err(error) if error.is_eof() => bail!("unexpected end of JSON input"),
            Err(error) => bail!("bad json: {error}"),
        }
    }

    /// A signal that arrived in some other form.
    pub(crate) fn compose(class: &str, entity: &str, deferred: bool, option: Value) -> Result<Self> {
        Self::new(compose(class, entity, deferred, option), entity)
    }

    fn new(json: Value, poster: &str) -> Result<Self> {
        let name = |key: &str| {
            let name = json[key].as_str().with_context(|| format!("bad json: `{key}` must be a string"))?;
            check_name(key, name).map(|()| name)
        };
        let class = match name("class")? {
            "FilesystemEvent" => Class::Filesystem,
            "PacketEvent" => Class::Packet,
            "ProcSetEvent" => Class::ProcSet,
            "LogEvent" => Class::Log,
            "JavaFunctionEvent" | "CFunctionEvent" => Class::Function,
            "NopEvent" => Class::Nop,
            class if class.ends_with("Action") => {
                bail!("{class:?} is an action, and only events can be posted")
            }
            class => bail!("Unknown class {class:?}"),
        };
        name("uuid")?;
        let entity = Some(name("entity")?).filter(|entity| *entity != NAMELESS).unwrap_or(poster).to_owned();
        check_name("entity", &entity)?;
        Ok(Self { json, class, entity })
    }

    pub(crate) fn json(&self) -> &Value {
        &self.json
    }

    pub(crate) fn entity(&self) -> &str {
        &self.entity
    }

    pub(crate) fn uuid(&self) -> &str {
        text(&self.json["uuid"])
    }

    pub(crate) fn is_thread_set(&self) -> bool {
        self.class == Class::ProcSet
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.json["deferred"] == true || self.is_thread_set()
    }

    /// Namazu lists them in any order, and a seed should give each the same lot every time.
    fn threads(&self) -> Vec<&str> {
        let listed = self.json["option"]["procs"].as_array().into_iter().flatten();
        let mut threads: Vec<&str> = listed.filter_map(Value::as_str).take(u16::MAX.into()).collect();
        threads.sort_by_key(|id| (id.len(), *id));
        threads
    }

    /// Gives `take` the event that it stands for, unless it says too little to be one.
    pub(crate) fn translate<T>(&self, take: impl FnOnce(Event<'_>) -> T) -> Result<Option<T>> {
        let checked = |event: Event<'_>| {
            check_name("node", event.node)?;
            ensure!(event.target.len() <= LONGEST_NAME, "the event's target is over {LONGEST_NAME} bytes");
            Ok(Some(take(event)))
        };
        if self.is_native() {
            return self.unpack(checked);
        }
        let option = &self.json["option"];
        let (packet, arguments);
        let (op, mut target, detail) = match self.class {
            Class::Filesystem => {
                let name = text(&option["op"]).trim_start_matches("pre-").trim_start_matches("post-");
                let Some(op) = name.parse().ok().filter(|op: &Op| op.layer() == Layer::Fs) else {
                    return Ok(None);
                };
                let path = text(&option["path"]);
                (op, stable_path(path), Detail::File { path, offset: 0, length: 0, caller: "", thread: 0 })
            }
            Class::Packet => {
                packet = Packet::of(option);
                (packet.op, packet.target(), packet.detail())
            }
            Class::ProcSet => {
                let threads = self.threads().len() as u16;
                (Op::Threads, String::new(), Detail::ThreadSet { threads, millicores: *MILLICORES })
            }
            Class::Log => (Op::Log, String::new(), Detail::Log { line: text(&option["message"]) }),
            Class::Function => {
                let op = if option["function_event_type"] == "return" { Op::Return } else { Op::Call };
                let params = option["params"].as_object().into_iter().flatten();
                arguments =
                    Vec::from_iter(params.map(|(name, value)| format!("{name}={}", shown(value)))).join(", ");
                let detail = Detail::Function {
                    thread: text(&option["thread_name"]),
                    text: &arguments,
                    is_alone: false,
                };
                (op, text(&option["function_name"]).to_owned(), detail)
            }
            Class::Nop => return Ok(None),
        };
        // A hint is the client's word on what is alike in every run, and so belongs in the class.
        if let Some(hint) = self.json["replay_hint"].as_str().filter(|hint| !hint.is_empty()) {
            target.extend([HINT, hint, "]"]);
        }
        checked(Event { node: &self.entity, op, target: &target, detail })
    }
}

/// The `replay_hint` that an event came with, or nothing.
pub fn hint_of<'a>(event: &Event<'a>) -> &'a str {
    event.target.strip_suffix(']').and_then(|target| target.split_once(HINT)).map_or("", |(_, hint)| hint)
}

/// Names reach logs and the environment of rules' commands.
pub(crate) fn check_name(key: &str, name: &str) -> Result<()> {
    ensure!(
        (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control),
        "`{key}` must have 1 to {LONGEST_NAME} bytes, and no control character"
    );
    Ok(())
}

fn compose(class: &str, entity: &str, deferred: bool, option: Value) -> Value {
    json!({ "class": class, "deferred": deferred, "entity": entity, "option": option, "type": "event", "uuid": new_uuid() })
}

pub(crate) fn new_uuid() -> String {
    Uuid::new_v4().to_string()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn shown(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
