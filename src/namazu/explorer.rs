//! Namazu's policies. They hold an event and then fail or reschedule it, while the core does only one
//! of these. So the waits are a [`Policy`], and the rest is done in front of the core.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use orchestrator_api::hint_of;
use orchestrator_core::{
    Action, Answer, Detail, Dice, Event, FileError, Layer, Local, Moment, Op, Orchestrator, Outcome, Policy,
    Report, Scheduler, Tally, ThreadPolicy, Tuning,
};
use parking_lot::Mutex;

use super::config::{Config, Wait};

/// What is left of a prioritized entity's wait.
const PRIORITY: f64 = 0.8;

pub struct Explorer {
    core: Local,
    pub disabled: Arc<AtomicBool>,
    fault_probability: f64,
    threads: Option<(ThreadPolicy, Tuning)>,
    dice: Mutex<Dice>,
    done: Arc<Mutex<Done>>,
}

/// After the waits.
#[derive(Default)]
struct Done {
    tally: Tally,
    is_calm: bool,
}

impl Explorer {
    pub fn new(config: &Config) -> Self {
        let seed = fastrand::u32(..).into();
        let waits = Waits { wait: config.wait.clone(), end_of_line: Duration::ZERO };
        Self {
            core: Local::start(Scheduler::new(seed, Box::new(waits), Vec::new()), drop),
            disabled: Arc::new(config.starts_disabled.into()),
            fault_probability: config.fault_probability,
            threads: config.threads,
            dice: Mutex::new(Dice::new(seed)),
            done: Arc::default(),
        }
    }

    fn draw(&self, event: &Event<'_>) -> Outcome {
        let dice = &mut *self.dice.lock();
        match (event.detail, self.threads) {
            (Detail::ThreadSet { threads, millicores }, Some((policy, tuning))) => {
                Outcome::Schedule(policy.assign(threads.into(), millicores, tuning, dice))
            }
            _ if event.op.is_minor() || !dice.chance(self.fault_probability) => Outcome::Proceed,
            _ if Action::IoError.applies_to(event.op) => Outcome::Fail(FileError::Io),
            _ if Action::Drop.applies_to(event.op) => Outcome::Drop,
            _ => Outcome::Proceed,
        }
    }
}

impl Orchestrator for Explorer {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        if self.disabled.load(Ordering::Relaxed) {
            return Answer::Now(Outcome::Proceed);
        }
        let (outcome, done) = (self.draw(event), Arc::clone(&self.done));
        self.core.submit(event).map(move |_| {
            let mut done = done.lock();
            let outcome = if done.is_calm { Outcome::Proceed } else { outcome };
            done.tally.count_outcome(&outcome);
            outcome
        })
    }

    fn calm(&self) {
        self.done.lock().is_calm = true;
        self.core.calm();
    }

    fn seed(&self) -> u64 {
        self.core.seed()
    }

    fn report(&self) -> Report {
        let mut report = self.core.report();
        report.tally += self.done.lock().tally;
        report
    }
}

struct Waits {
    wait: Wait,
    end_of_line: Duration,
}

impl Policy for Waits {
    /// Thread sets and log lines wait too, as in Namazu. No rule is made of that here.
    fn decide(&mut self, event: &Event<'_>, moment: Moment<'_>) -> Action {
        let time = match &self.wait {
            _ if event.op.layer() == Layer::Proc && event.op != Op::Threads => Duration::ZERO,
            Wait::Hashed { seed, longest } => hashed(seed, hint_of(event), *longest),
            Wait::Between { shortest, longest, prioritized } => {
                let drawn = *shortest + (*longest - *shortest).mul_f64(moment.dice().unit());
                let is_prioritized = prioritized.iter().any(|entity| entity == event.node);
                let time = if is_prioritized { drawn.mul_f64(PRIORITY) } else { drawn };
                if shortest == longest {
                    self.end_of_line = self.end_of_line.max(moment.now) + time;
                    self.end_of_line - moment.now
                } else {
                    time
                }
            }
        };
        if time.is_zero() { Action::Accept } else { Action::Hold(time) }
    }
}

fn hashed(seed: &str, hint: &str, longest: Duration) -> Duration {
    let fnv_1a = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = seed.bytes().chain(hint.bytes()).fold(0xcbf2_9ce4_8422_2325, fnv_1a);
    Duration::from_nanos(hash.checked_rem(longest.as_nanos() as u64).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use orchestrator_core::{Decision, Scheduling};

    use super::*;

    const MKDIR: Event = Event {
        node: "a",
        op: Op::Mkdir,
        target: "d",
        detail: Detail::File { path: "d", offset: 0, length: 0, caller: "", thread: 0 },
    };

    /// When events that all come at once are let go, in milliseconds.
    fn releases(wait: Wait, events: &[Event<'_>]) -> Vec<u128> {
        let waits = Waits { wait, end_of_line: Duration::ZERO };
        let mut scheduler = Scheduler::new(1, Box::new(waits), Vec::new());
        events.iter().for_each(|event| drop::<Decision>(scheduler.decide(event, Duration::ZERO)));
        let next = || scheduler.next_deadline().inspect(|time| assert!(scheduler.pop_due(*time).is_some()));
        std::iter::from_fn(next).map(|time| time.as_millis()).collect()
    }

    fn between(shortest: u64, longest: u64) -> Wait {
        let [shortest, longest] = [shortest, longest].map(Duration::from_millis);
        Wait::Between { shortest, longest, prioritized: vec!["b".into()] }
    }

    #[test]
    fn equal_bounds_make_one_line_and_others_overlap() {
        let hasty = Event { node: "b", ..MKDIR };
        assert_eq!(releases(between(10, 10), &[MKDIR, hasty, MKDIR]), [10, 18, 28]);
        for (event, expected) in [(MKDIR, (30, 99)), (hasty, (24, 79))] {
            let times = releases(between(30, 100), &[event; 1000]);
            assert_eq!((times[0], times[999]), expected);
        }
    }

    #[test]
    fn replayable_waits_are_namazus() {
        let wait = |longest| Wait::Hashed { seed: "s".into(), longest };
        let events = ["d", "d [hint x]", "d [hint y]"].map(|target| Event { target, ..MKDIR });
        let times = releases(wait(Duration::from_secs(1)), &events);
        assert!(times.iter().zip([173, 685, 765]).all(|(time, rounded)| rounded - time <= 1), "{times:?}");
        assert_eq!((times.len(), releases(wait(Duration::ZERO), &events).len()), (3, 0));
    }

    #[test]
    fn faults_and_schedules_come_after_the_wait_but_not_after_calm() {
        let tuning = Tuning { uses_batch: false, ..Tuning::default() };
        let explorer = |wait| {
            let (threads, usual) =
                (Some((ThreadPolicy::Mild, tuning)), Config::load_or_default(None).unwrap());
            Explorer::new(&Config { wait: between(wait, wait), fault_probability: 1.0, threads, ..usual })
        };
        let ask = |explorer: &Explorer, event| {
            let (answer, answered) = crossbeam_channel::bounded(1);
            explorer.submit(&event).then(move |outcome| answer.send(outcome).unwrap());
            answered
        };
        let (quick, slow) = (explorer(1), explorer(3_600_000));
        let set = Event { op: Op::Threads, detail: Detail::ThreadSet { threads: 1, millicores: 1 }, ..MKDIR };
        let Ok(Outcome::Schedule(assigned)) = ask(&quick, set).recv() else { panic!("no schedule") };
        assert!(matches!(assigned[..], [Scheduling::Ordinary { .. }]));
        assert_eq!(ask(&quick, MKDIR).recv(), Ok(Outcome::Fail(FileError::Io)));
        assert_eq!(
            quick.report().tally.to_string().split_once("; ").unwrap().1,
            "held 2, failed 1, rescheduled 1"
        );

        let held = ask(&slow, MKDIR);
        slow.calm();
        assert_eq!(held.recv(), Ok(Outcome::Proceed));
    }
}
