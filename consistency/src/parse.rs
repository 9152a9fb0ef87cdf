//! Reads a history's JSON lines.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

use crate::deadline::Deadline;
use crate::history::{Action, History, Key, Line, Operation, Outcome};
use crate::value::{Value, Values, canonical};

/// About ten million operations. It also keeps line numbers within `Line`.
const MOST_BYTES: u64 = 1 << 30;
/// Room for a read of a set with millions of members.
const LONGEST_LINE: u64 = 64 << 20;
const TOO_LARGE: &str = "the history is larger than 1 GiB; record fewer operations";

#[derive(Deserialize)]
struct Record {
    process: Json,
    #[serde(rename = "type")]
    kind: Kind,
    f: Option<Function>,
    key: Option<Json>,
    #[serde(default, deserialize_with = "even_if_null")]
    value: Option<Json>,
    node: Option<Json>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Invoke,
    Ok,
    Fail,
    Info,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Function {
    Read,
    Write,
    Cas,
    Add,
}

fn even_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

pub fn read(path: &Path, deadline: Deadline) -> Result<History> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MOST_BYTES, TOO_LARGE);
    // A pipe tells no length beforehand.
    let mut input = BufReader::new(file.take(MOST_BYTES + 1));
    let mut pairing = Pairing::new();
    let mut bytes = Vec::new();
    // Forgiven if nothing follows. A cut invocation was never sent, and a cut completion stays unknown.
    let mut cut_short = None;
    for line in 1.. {
        deadline.check_now_and_then(line as usize)?;
        bytes.clear();
        if input.by_ref().take(LONGEST_LINE + 1).read_until(b'\n', &mut bytes)? == 0 {
            break;
        }
        ensure!(input.get_ref().limit() > 0, TOO_LARGE);
        ensure!(bytes.len() as u64 <= LONGEST_LINE, "line {line} is longer than 64 MiB; use smaller values");
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_end();
        if text.is_empty() {
            continue;
        }
        if let Some(cut) = cut_short {
            bail!("line {cut} stops in the middle of its JSON; append each object whole, on one line");
        }
        ensure!(
            text.trim_ascii_start().starts_with(b"{"),
            "line {line} is not a JSON object; write one object on each line, in UTF-8"
        );
        match serde_json::from_slice(text) {
            Ok(record) => pairing.add(record, line).map_err(|error| anyhow!("line {line}: {error}"))?,
            Err(error) if error.is_eof() => cut_short = Some(line),
            Err(error) => {
                bail!("line {line}: {}", error.to_string().replace(" at line 1 column", " at column"))
            }
        }
    }
    Ok(pairing.history)
}

/// Numbers the names of keys or of processes.
#[derive(Default)]
struct Names(FxHashMap<String, (u32, Spelling)>);

#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    Text,
    Number,
}

impl Names {
    /// Unlike two values, two names taken for one can invent a violation, so nothing is guessed.
    fn number(&mut self, field: &str, name: Json, assign: impl FnOnce(&str) -> usize) -> Result<u32> {
        let (text, spelling) = match name {
            Json::String(text) => (text, Spelling::Text),
            Json::Number(_) => (canonical(name).to_string(), Spelling::Number),
            _ => bail!("`{field}` must be a string or a number"),
        };
        if let Some(&(number, first)) = self.0.get(&text) {
            ensure!(
                first == spelling,
                "the {field} {text} appears both with and without quotes; spell it one way"
            );
            return Ok(number);
        }
        let number = assign(&text) as u32;
        self.0.insert(text, (number, spelling));
        Ok(number)
    }
}

struct Open {
    function: Function,
    key: usize,
    index: usize,
}

struct Pairing {
    history: History,
    processes: Names,
    nodes: Names,
    keys: Names,
    unnamed_key: Option<usize>,
    open: FxHashMap<u32, Open>,
}

fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

impl Pairing {
    fn new() -> Self {
        Self {
            history: History { keys: Vec::new(), values: Values::new(), names: Vec::new() },
            processes: Names::default(),
            nodes: Names::default(),
            keys: Names::default(),
            unnamed_key: None,
            open: FxHashMap::default(),
        }
    }

    fn add(&mut self, record: Record, line: Line) -> Result<()> {
        let History { keys, values, names } = &mut self.history;
        let mut add_name = |name: &str| append(names, name.to_owned());
        let mut add_key =
            |name: Option<&str>| append(keys, Key { name: name.map(str::to_owned), operations: Vec::new() });
        let process = self.processes.number("process", record.process, &mut add_name)?;
        // Only shown, so any JSON will do.
        let node = record.node.map(|node| if node.is_string() { node } else { node.to_string().into() });
        let node = node.map(|node| self.nodes.number("node", node, add_name)).transpose()?;
        let key =
            record.key.map(|key| self.keys.number("key", key, |name| add_key(Some(name)))).transpose()?;
        let key = key.map(|key| key as usize);

        if record.kind == Kind::Invoke {
            let function = record.f.context("an invoke needs `f`: read, write, cas or add")?;
            let action = action(function, record.value, values)?;
            let key = key.unwrap_or_else(|| *self.unnamed_key.get_or_insert_with(|| add_key(None)));
            let operation = Operation { action, invoked: line, outcome: Outcome::Unknown, process, node };
            let index = append(&mut keys[key].operations, operation);
            self.open.insert(process, Open { function, key, index });
            return Ok(());
        }

        let open = self.open.remove(&process).with_context(|| {
            format!(
                "process {} completes an operation but has none open; write an invoke first, and give each \
                 client its own `process`",
                names[process as usize]
            )
        })?;
        let operation = &mut keys[open.key].operations[open.index];
        ensure!(
            record.f.is_none_or(|f| f == open.function) && key.is_none_or(|key| key == open.key),
            "`f` or `key` differs from the invoke on line {}; give each client its own `process`",
            operation.invoked
        );
        operation.node = node.or(operation.node);
        operation.outcome = match record.kind {
            Kind::Ok => Outcome::Ok(line),
            Kind::Fail => Outcome::Failed(line),
            Kind::Info | Kind::Invoke => Outcome::Unknown,
        };
        if (record.kind, open.function) == (Kind::Ok, Function::Read) {
            let value = record.value.context("an ok read needs `value`; write null if the key is absent. Or do two clients share this `process`?")?;
            operation.action = Action::Read(values.intern(value));
        }
        Ok(())
    }
}

fn action(function: Function, value: Option<Json>, values: &mut Values) -> Result<Action> {
    Ok(match (function, value) {
        (Function::Read, _) => Action::Read(Value::ABSENT),
        (_, None) => bail!("the invoke of a write, cas or add needs `value`"),
        (Function::Write, Some(value)) => Action::Write(values.intern(value)),
        (Function::Add, Some(value)) => Action::Add(values.intern(value)),
        (Function::Cas, Some(value)) => {
            let (expected, new) =
                serde_json::from_value(value).ok().context("the `value` of a cas must be [expected, new]")?;
            Action::Cas { expected: values.intern(expected), new: values.intern(new) }
        }
    })
}
