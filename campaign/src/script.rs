//! A policy or a watcher that is written in Rhai.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use orchestrator_core::{Action, Detail, Event, Layer, Moment, Op, Policy, Watcher};
use parking_lot::Mutex;
use rhai::debugger::{DebuggerCommand, DebuggerEvent};
use rhai::{AST, CallFnOptions, Dynamic, Engine, EvalAltResult, FuncArgs, Map, Scope};

use crate::extension::Hooks;
use crate::{Scenario, toml_file};

/// For one call. All events wait meanwhile.
const MOST_OPERATIONS: u64 = 1_000_000;
const DEEPEST: usize = 64;
const LONGEST_RETRACING: Duration = Duration::from_millis(500);
/// Each with its number of parameters.
const START: (&str, usize) = ("start", 0);
const DECIDE: (&str, usize) = ("decide", 1);
const WATCH: (&str, usize) = ("watch", 1);

pub(crate) struct Script {
    name: String,
    engine: Engine,
    code: AST,
}

/// A script in one run. Its policy and its watcher share it.
#[derive(Clone)]
struct Running(Arc<Mutex<State>>);

struct State {
    script: Script,
    /// The script's `this`.
    own: Dynamic,
    /// What `fail` was first called with.
    objection: Arc<Mutex<Option<String>>>,
    /// `None` after an error, since the script would only repeat it.
    hooks: Option<Hooks>,
}

type Parts = (Option<Box<dyn Policy>>, Option<Box<dyn Watcher>>);

impl Script {
    pub fn load(scenario: &Scenario) -> Result<Option<Self>> {
        let Some(path) = &scenario.script else { return Ok(None) };
        let (name, text) = (path.display().to_string(), toml_file::read_text(&scenario.folder.join(path))?);
        let mut engine = Engine::new();
        // With a limit on sizes, Rhai would measure a whole list at each push.
        engine.set_max_operations(MOST_OPERATIONS);
        engine.set_max_call_levels(DEEPEST).set_max_expr_depths(DEEPEST, DEEPEST);
        // Or a misspelt field would be no error, and a watcher would never object.
        engine.set_fail_on_invalid_map_property(true).set_strict_variables(true).disable_symbol("sleep");
        engine.on_print(|text| log::info!("{text}")).on_debug(|text, _, at| log::info!("{at}: {text}"));
        let code = engine
            .compile(text.trim_start_matches('\u{feff}'))
            .map_err(|error| anyhow!("{name}: {error}"))?;
        let script = Self { name, engine, code };
        ensure!(
            script.decides() || script.has(WATCH),
            "{} has neither `fn decide(event)` nor `fn watch(event)`",
            script.name
        );
        Ok(Some(script))
    }

    pub fn decides(&self) -> bool {
        self.has(DECIDE)
    }

    fn has(&self, signature: (&str, usize)) -> bool {
        self.code.iter_functions().any(|function| (function.name, function.params.len()) == signature)
    }

    pub fn start(mut self, hooks: &Hooks) -> Result<Parts> {
        let objection = Arc::new(Mutex::new(None));
        let (raised, is_unsynced) = (Arc::clone(&objection), Arc::clone(&hooks.is_unsynced));
        self.engine.register_fn("fail", move |reason: &str| {
            raised.lock().get_or_insert(reason.to_owned());
        });
        self.engine.register_fn("unsynced", move |node: &str, path: &str| {
            is_unsynced(node, &path.to_owned().into())
        });
        let (starts, decides, watches) = (self.has(START), self.decides(), self.has(WATCH));
        let mut state = State { script: self, own: Map::new().into(), objection, hooks: Some(hooks.clone()) };
        if starts {
            drop(state.call(START, || ())?);
        }
        let running = Running(Arc::new(Mutex::new(state)));
        Ok((decides.then(|| Box::new(running.clone()) as _), watches.then(|| Box::new(running) as _)))
    }
}

impl State {
    fn call<A: FuncArgs>(
        &mut self,
        (function, _): (&str, usize),
        arguments: impl Fn() -> A,
    ) -> Result<Dynamic> {
        let answer = self.evaluate(function, arguments()).map_err(|mut error| {
            while let EvalAltResult::ErrorInFunctionCall(_, _, cause, _) = *error {
                error = cause;
            }
            let line = error.take_position().line().unwrap_or_else(|| self.retrace(function, arguments()));
            let place = format!("{}, line {line}", self.script.name);
            match *error {
                EvalAltResult::ErrorTooManyOperations(_) => {
                    anyhow!("{place}: `{function}` was still running after {MOST_OPERATIONS} steps")
                }
                cause => anyhow!("{place}: {cause}"),
            }
        })?;
        if function != WATCH.0 && self.objection.lock().is_some() {
            bail!("{}: `{function}` called `fail`, which only `watch` may do", self.script.name);
        }
        Ok(answer)
    }

    fn evaluate(&mut self, function: &str, arguments: impl FuncArgs) -> Result<Dynamic, Box<EvalAltResult>> {
        let Script { engine, code, .. } = &self.script;
        let options = CallFnOptions::new().bind_this_ptr(&mut self.own);
        engine.call_fn_with_options(options, &mut Scope::new(), code, function, arguments)
    }

    /// Rhai does not say where it ran into a limit, so this repeats the call in its debugger, and returns the last
    /// line reached. The debugger copies every argument, even a long list, and so cannot stay on.
    fn retrace(&mut self, function: &str, arguments: impl FuncArgs) -> usize {
        let (line, began) = (Arc::new(AtomicUsize::new(0)), Instant::now());
        let reached = Arc::clone(&line);
        self.script
            .engine
            .on_progress(move |_| (began.elapsed() > LONGEST_RETRACING).then_some(Dynamic::UNIT));
        self.script.engine.register_debugger(
            |_, debugger| debugger,
            move |_, event, _, _, at| {
                at.line()
                    .filter(|_| matches!(event, DebuggerEvent::Step))
                    .inspect(|line| reached.store(*line, Ordering::Relaxed));
                Ok(DebuggerCommand::StepInto)
            },
        );
        drop(self.evaluate(function, arguments));
        line.load(Ordering::Relaxed)
    }

    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let (began, busy) = (Instant::now(), Arc::clone(&self.hooks.as_ref()?.busy));
        let result = work(self);
        *busy.lock() += began.elapsed();
        result.map_err(|error| self.hooks.take().map(|hooks| (hooks.complain)(error))).ok()
    }
}

impl Policy for Running {
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        let decide = |state: &mut State| {
            let answer = state.call(DECIDE, || (describe(event, moment),))?;
            rhai::serde::from_dynamic::<Option<Action>>(&answer)
                .map_err(|error| anyhow!("{error}"))
                .with_context(|| {
                    format!("{}: `decide` returned {answer:?}, which is no `do` of a rule", state.script.name)
                })
        };
        let action = self.disturbs(event.op).then(|| self.0.lock().guarded(decide));
        action.flatten().flatten().unwrap_or(Action::Accept)
    }

    fn disturbs(&self, op: Op) -> bool {
        matches!(op.layer(), Layer::Fs | Layer::Net | Layer::App)
    }
}

impl Watcher for Running {
    fn see(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Result<(), String> {
        let mut state = self.0.lock();
        state.guarded(|state| state.call(WATCH, || (describe(event, moment),)));
        state.objection.lock().take().map_or(Ok(()), Err)
    }
}

/// Every event has every field, and those that do not apply are empty or 0.
fn describe(event: &Event<'_>, moment: Moment<'_>) -> Map {
    let (path, offset, length, caller, to, port, text) = match event.detail {
        Detail::File { path, offset, length, caller, .. } => (path, offset, length, caller, "", 0, &[][..]),
        Detail::Packet { to, port, length, sender, opening, .. } => {
            ("", 0, length.into(), sender, to, port.unwrap_or(0), opening)
        }
        Detail::Log { line } => ("", 0, 0, "", "", 0, line.as_bytes()),
        Detail::Thread { name } => ("", 0, 0, name, "", 0, &[][..]),
        Detail::Function { thread, text, .. } => ("", 0, 0, thread, "", 0, text.as_bytes()),
        _ => ("", 0, 0, "", "", 0, &[][..]),
    };
    let fields: [(&str, Dynamic); 16] = [
        ("node", event.node.into()),
        ("layer", event.op.layer().name().into()),
        ("op", event.op.name().into()),
        ("target", event.target.into()),
        ("nth", (moment.key.nth as i64).into()),
        ("message", moment.message.into()),
        ("boot", moment.boot.into()),
        ("seconds", moment.now.as_secs_f64().into()),
        ("random", moment.dice().unit().into()),
        ("path", path.into()),
        ("offset", (offset as i64).into()),
        ("length", (length as i64).into()),
        ("caller", caller.into()),
        ("to", to.into()),
        ("port", i64::from(port).into()),
        ("text", String::from_utf8_lossy(text).into_owned().into()),
    ];
    fields.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
