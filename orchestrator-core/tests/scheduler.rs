//! Rules and policies, on a clock that the tests turn by hand.

use std::collections::HashMap;
use std::time::Duration;

use orchestrator_core::policy::{Allowed, Cast, Choice, OutagePlanner, Planner};
use orchestrator_core::{
    Action, Blow, Course, Crash, Decision, Detail, Dice, Event, Fault, FileError, Layer, Op, Order, Outcome,
    Phase, Rule, Scheduler, Span, Strike,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PROCEED: Decision = Decision::Now(Outcome::Proceed);
const FAIL: Decision = Decision::Now(Outcome::Fail(FileError::Io));
const DROP: Decision = Decision::Now(Outcome::Drop);

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn file<'a>(node: &'a str, op: Op, path: &'a str) -> Event<'a> {
    Event {
        node,
        op,
        target: path,
        detail: Detail::File { path, offset: 0, length: 1, caller: "cat", thread: 1 },
    }
}

fn send<'a>(node: &'a str, to: &'a str) -> Event<'a> {
    Event {
        node,
        op: Op::Send,
        target: to,
        detail: Detail::Packet { to, port: Some(80), length: 1, sender: node, receiver: to, opening: b"" },
    }
}

fn threads() -> Event<'static> {
    Event {
        node: "a",
        op: Op::Threads,
        target: "",
        detail: Detail::ThreadSet { threads: 4, millicores: 1000 },
    }
}

fn parse(rule: &str) -> Result<Rule, toml::de::Error> {
    toml::from_str(&rule.replace("; ", "\n"))
}

fn with_rules(rules: &[&str]) -> Scheduler {
    Scheduler::new(
        1,
        Choice::Dumb.build(Allowed::default()),
        rules.iter().map(|rule| parse(rule).unwrap()).collect(),
    )
}

fn orders(scheduler: &mut Scheduler) -> Vec<Order> {
    std::iter::from_fn(|| scheduler.pop_order()).collect()
}

fn random(seed: u64, delay: &str, fault_rate: f64, faults: &[Fault]) -> Scheduler {
    let allowed = Allowed { faults: faults.to_vec(), ..Allowed::default() };
    Scheduler::new(
        seed,
        Choice::Random { delay: delay.parse().unwrap(), fault_rate }.build(allowed),
        Vec::new(),
    )
}

/// What becomes of an event that has the scheduler to itself: its delay, or its outcome.
fn fate(scheduler: &mut Scheduler, event: &Event, now: Duration) -> Result<Duration, Outcome> {
    match scheduler.decide(event, now) {
        Decision::Now(outcome) => Err(outcome),
        Decision::Held(ticket) => {
            let delay = scheduler.next_deadline().unwrap() - now;
            assert_eq!(scheduler.pop_early(now), Some(ticket));
            Ok(delay)
        }
    }
}

/// Event `n` of a small vocabulary.
fn event(n: u8) -> Event<'static> {
    let node = ["a", "b"][usize::from(n % 2)];
    match n / 2 % 4 {
        0 => file(node, Op::Write, "log"),
        1 => file(node, Op::Fsync, "log"),
        2 => send(node, "c"),
        _ => threads(),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn dumb_holds_nothing(events: Vec<u8>) {
        let mut scheduler = with_rules(&[]);
        for n in events {
            prop_assert_eq!(scheduler.decide(&event(n), ms(0)), PROCEED);
        }
    }

    #[test]
    fn random_releases_each_event_once_in_bounds_and_in_order(seed: u64, gaps in prop::collection::vec(0..3u64, 1..200)) {
        let (mut scheduler, mut now, mut arrivals, mut releases) = (random(seed, "2ms..9ms", 0.0, &[]), ms(0), HashMap::new(), Vec::new());
        let mut advance = |scheduler: &mut Scheduler, until| {
            while let Some(deadline) = scheduler.next_deadline().filter(|deadline| *deadline <= until) {
                releases.push((deadline, scheduler.pop_due(deadline).unwrap()));
            }
        };
        for gap in &gaps {
            now += ms(*gap);
            advance(&mut scheduler, now);
            prop_assert_eq!(scheduler.pop_due(now), None);
            let Decision::Held(ticket) = scheduler.decide(&send("a", "b"), now) else { panic!("not held") };
            arrivals.insert(ticket, now);
        }
        advance(&mut scheduler, Duration::MAX);
        prop_assert!(releases.is_sorted());
        for (time, ticket) in releases {
            prop_assert!((ms(2)..=ms(9)).contains(&(time - arrivals.remove(&ticket).unwrap())));
        }
        prop_assert!(arrivals.is_empty());
    }

    #[test]
    fn extra_events_shift_no_other_decision(seed: u64, events: Vec<(u8, bool)>) {
        let [mut plain, mut noisy] = [(); 2].map(|()| random(seed, "0ms..9ms", 0.2, Fault::ALL));
        for (n, heartbeat) in events {
            if heartbeat {
                let _ = fate(&mut noisy, &send("a", "monitor"), ms(0));
            }
            prop_assert_eq!(fate(&mut plain, &event(n), ms(0)), fate(&mut noisy, &event(n), ms(0)));
        }
    }

    #[test]
    fn recorded_decisions_replay_through_toml(seed: u64, events: Vec<u8>) {
        let mut original = random(seed, "0ms..9ms", 0.2, Fault::ALL).recording();
        let fates: Vec<_> = events.iter().map(|n| fate(&mut original, &event(*n), ms(0))).collect();
        let stored = original.report().decisions.into_iter().map(|fired| toml::to_string(&fired.rule).unwrap());
        let rules = stored.map(|text| toml::from_str(&text).unwrap()).collect();
        let mut replay = Scheduler::new(seed, Choice::Dumb.build(Allowed::default()), rules);
        prop_assert_eq!(fates, events.iter().map(|n| fate(&mut replay, &event(*n), ms(0))).collect::<Vec<_>>());
        prop_assert!(replay.report().rules.iter().all(|rule| rule.times == 1));
    }
}

#[test]
fn a_seed_means_the_same_in_every_build() {
    let mut scheduler = random(7, "0ms..9ms", 0.0, &[]);
    let delays =
        [(); 3].map(|()| fate(&mut scheduler, &file("db1", Op::Fsync, "wal"), ms(0)).unwrap().as_micros());
    assert_eq!(delays, [6991, 8995, 2606]);
}

#[test]
fn equal_deadlines_keep_their_order_and_do_not_add_up() {
    let mut scheduler = random(1, "100ms", 0.0, &[]);
    let held: Vec<_> = (0..100).map(|_| scheduler.decide(&send("a", "b"), ms(0))).collect();
    assert_eq!(scheduler.pop_due(ms(99)), None);
    assert_eq!(
        held,
        std::iter::from_fn(|| scheduler.pop_due(ms(100)).map(Decision::Held)).collect::<Vec<_>>()
    );
    assert_eq!(scheduler.disturbed(ms(500)), ms(100));
}

#[test]
fn random_faults_come_at_their_rate_and_only_where_allowed() {
    let mut scheduler = random(1, "0ms", 0.1, &[Fault::Drop]);
    let mut failures = |event, phase| {
        scheduler.enter(phase, ms(0));
        (0..10_000).filter(|_| scheduler.decide(&event, ms(0)) != PROCEED).count()
    };
    assert!((900..1100).contains(&failures(send("a", "b"), Phase::Workload)));
    assert_eq!(failures(file("a", Op::Write, "log"), Phase::Workload), 0);
    assert_eq!(failures(send("a", "b"), Phase::Boot), 0);
    assert_eq!(failures(send("a", "b"), Phase::Quiet), 0);
}

#[test]
fn auto_alone_keeps_to_its_budget_and_keeps_going() {
    let mut scheduler = Scheduler::new(3, Choice::Auto.build(Allowed::default()), Vec::new());
    let mut spent = ms(0);
    for now in (0..60_000).map(ms) {
        spent += fate(&mut scheduler, &file("a", Op::Read, "big"), now).unwrap_or_default();
        assert!(spent <= ms(250) + now / 10);
    }
    assert!(spent > ms(2000), "{spent:?}");
}

#[test]
fn a_rule_counts_only_what_it_matches() {
    let mut scheduler = with_rules(&[
        "when = { node = 'db*', op = 'fsync', path = 'wal/*', nth = 2, times = 2 }; do = 'io-error'",
    ]);
    let events = [
        (file("db1", Op::Fsync, "member/wal/1"), PROCEED),
        (file("db1", Op::Write, "member/wal/1"), PROCEED),
        (file("db1", Op::Fsync, "member/narwal/1"), PROCEED),
        (file("web", Op::Fsync, "wal/1"), PROCEED),
        (file("db2", Op::Fsync, "wal/2"), FAIL),
        (file("db1", Op::Fsync, "member/wal/1"), FAIL),
        (file("db1", Op::Fsync, "member/wal/1"), PROCEED),
    ];
    for (event, decision) in events {
        assert_eq!(scheduler.decide(&event, ms(0)), decision, "{event:?}");
    }
    assert_eq!(scheduler.report().rules[0].times, 2);
}

#[test]
fn start_up_shifts_no_count_of_the_workload() {
    let mut scheduler = with_rules(&[
        "when = { op = 'send', nth = 1 }; do = 'drop'",
        "when = { boot = true, nth = 2 }; do = 'drop'",
    ]);
    scheduler.enter(Phase::Boot, ms(0));
    assert_eq!([(); 3].map(|()| scheduler.decide(&send("a", "b"), ms(0))), [PROCEED, DROP, PROCEED]);
    scheduler.enter(Phase::Workload, ms(0));
    assert_eq!([(); 2].map(|()| scheduler.decide(&send("a", "b"), ms(0))), [DROP, PROCEED]);
}

#[test]
fn the_first_deciding_rule_wins_and_shell_rules_fire_besides() {
    let mut scheduler = with_rules(&[
        "when = { to = 'b' }; do = 'nothing'",
        "when = { to = 'b', port = 80 }; do = 'accept'",
        "when = { node = 'a' }; do = 'drop'",
        "when = { to = 'b' }; do = { shell = 'date' }",
    ]);
    assert_eq!(scheduler.decide(&send("a", "b"), ms(0)), PROCEED);
    assert_eq!(scheduler.decide(&send("a", "c"), ms(0)), DROP);
    assert_eq!(
        scheduler.decide(&file("a", Op::Write, "log"), ms(0)),
        PROCEED,
        "only a packet can be dropped"
    );
    assert_eq!(
        [scheduler.pop_order(), scheduler.pop_order()],
        [Some(Order::Shell { script: "date".into(), origin: Some("a".into()) }), None]
    );
    assert!(scheduler.report().rules.iter().all(|rule| rule.times == 1));
}

#[test]
fn a_hold_ends_after_the_event_it_waits_for() {
    let mut scheduler = with_rules(&[
        "when = { op = 'write' }; do = { hold = '1s' }; until = { op = 'send', nth = 1 }",
        "when = { op = 'send' }; do = { hold = '20ms' }",
    ]);
    let write = scheduler.decide(&file("a", Op::Write, "log"), ms(0));
    let packet = scheduler.decide(&send("b", "a"), ms(10));
    assert_eq!(scheduler.pop_due(ms(30)).map(Decision::Held), Some(packet));
    assert_eq!(scheduler.pop_due(ms(30)), None);
    assert_eq!(scheduler.pop_due(ms(31)).map(Decision::Held), Some(write));
    assert_eq!(scheduler.decide(&file("a", Op::Write, "log"), ms(40)), PROCEED, "the first send is past");
}

#[test]
fn time_under_changed_scheduling_counts_as_disturbed() {
    let mut scheduler = with_rules(&["when = { op = 'threads', nth = 2 }; do = { schedule = 'mild' }"]);
    assert_eq!(scheduler.decide(&threads(), ms(0)), PROCEED);
    assert!(
        matches!(scheduler.decide(&threads(), ms(10)), Decision::Now(Outcome::Schedule(each)) if each.len() == 4)
    );
    assert_eq!(scheduler.decide(&threads(), ms(35)), PROCEED);
    assert_eq!(scheduler.disturbed(ms(100)), ms(25));
}

#[test]
fn a_rule_that_could_never_work_is_refused() {
    let cases = [
        ("when = { op = 'send', path = 'x' }; do = 'drop'", "no event can match"),
        ("when = { op = 'write' }; do = 'drop'", "does not fit"),
        ("when = { log = 'x' }; do = { hold = '1s' }", "does not fit"),
        ("when = {}; do = 'drop'; until = {}", "`until` needs"),
        ("when = { nth = 0 }; do = 'drop'", "nonzero"),
        ("when = { paht = 'x' }; do = 'drop'", "unknown field `paht`"),
        ("when = {}; do = { hold = 80 }", "with a unit"),
        ("when = { log = '(' }; do = 'nothing'", "unclosed group"),
        ("when = { op = 'read' }; do = { fail = 'ENOSPC' }", "does not fit"),
        ("when = { op = 'write' }; do = { fail = 'ENOENT' }", "EDQUOT"),
        ("when = { op = 'fsync' }; do = 'short-write'", "does not fit"),
        ("when = { op = 'send', done = true }; do = 'kill'", "no event can match"),
        ("when = { op = 'write', done = true }; do = 'io-error'", "`done` belongs"),
        ("when = { op = 'write' }; do = 'kill'; keep = 'none'", "`keep` needs"),
        ("when = { op = 'write' }; do = 'power-loss'; keep = 'torn:x'", "whole number"),
        ("when = { after = '1s' }; do = 'drop'", "is a moment"),
        ("when = { after = '1s' }; do = 'kill'", "say whom"),
        ("when = {}; do = 'drop'; for = '1s'", "`for` needs"),
        ("when = {}; do = 'heal'; on = 'a'", "`on` needs"),
        ("when = {}; do = 'pause'; on = []", "list is empty"),
        ("when = {}; do = 'pause'; on = 3", "a name in quotes"),
        ("when = {}; do = 'pause'; reject = true", "need do = \"partition\""),
        ("when = {}; do = 'pause'; until = { while_held = {} }", "directly in `when`"),
        ("when = {}; do = 'pause'; fro = '1s'", "unknown field `fro`"),
    ];
    for (rule, complaint) in cases {
        let error = parse(rule).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

#[test]
fn rules_read_as_sentences() {
    let cases = [
        (
            "when = { node = 'db1', op = 'fsync', path = 'wal/*', nth = 3 }; do = 'io-error'",
            "fail db1's 3rd fsync of wal/* with an I/O error, losing its unsynced data",
        ),
        ("when = { node = 'db1', op = 'send', to = 'db2' }; do = 'drop'", "drop every send by db1 to db2"),
        (
            "when = { op = 'write', boot = true, nth = 11, times = 2 }; do = { hold = '1500us' }",
            "hold the 11th to 12th write during start-up for 1.5 ms",
        ),
        (
            "when = { log = 'lead', nth = 1 }; do = { shell = 'date' }",
            "run `date` at the 1st log line matching /lead/",
        ),
        (
            "when = { op = 'send', nth = 1, while_held = { op = 'write' } }; do = 'kill'; on = 'all'; for = '1s'",
            "kill all nodes at the 1st send while any write is held, for 1 s",
        ),
        (
            "when = { after = '2s' }; do = 'partition'; on = ['a', 'b']; until = { log = 'x', nth = 1 }",
            "cut a and b off from the other nodes at 2 s into the workload, until the 1st log line matching /x/",
        ),
    ];
    for (rule, sentence) in cases {
        assert_eq!(parse(rule).unwrap().to_string(), sentence);
    }
}

/// 50,000 heartbeats, one rare message, three writes and a thread set.
fn profile() -> Course {
    let mut scheduler = with_rules(&[]).recording();
    let events = [
        (send("a", "heartbeat"), 50_000),
        (send("a", "rare"), 1),
        (file("a", Op::Write, "log"), 3),
        (threads(), 9),
    ];
    for (event, times) in events {
        (0..times).for_each(|_| assert_eq!(scheduler.decide(&event, ms(0)), PROCEED));
    }
    scheduler.report().course
}

#[test]
fn aimed_holds_are_few_and_bounded() {
    let mut planner = Planner::new(&profile(), &[], ms(5000), Allowed::default(), &Default::default());
    for dice in &mut Vec::from_iter((0..2000).map(Dice::new)) {
        let length = |Rule { action, .. }: &Rule| {
            if let Action::Hold(time) = action { *time } else { panic!("{action:?}") }
        };
        let plan = planner.holds(dice);
        assert!((1..=3).contains(&plan.len()) && plan.iter().map(length).sum::<Duration>() <= ms(3000));
    }
}

#[test]
fn plans_reach_every_rare_event_among_heartbeats() {
    for campaign in 0..50 {
        let mut planner = Planner::new(&profile(), &[], ms(50), Allowed::default(), &Default::default());
        let plans: Vec<Rule> =
            (0..30).flat_map(|run| planner.holds(&mut Dice::new(campaign * 100 + run))).collect();
        for (target, nth) in [("rare", 1), ("log", 1), ("log", 2), ("log", 3), ("heartbeat", 1)] {
            let holds = |rule: &Rule| {
                rule.when.target.as_deref() == Some(target) && rule.when.nth.is_some_and(|n| n.get() == nth)
            };
            assert!(plans.iter().any(holds), "campaign {campaign} missed {target} {nth}");
        }
    }
}

#[test]
fn a_crash_after_an_operation_waits_for_its_report_and_then_for_its_owner() {
    let mut scheduler =
        with_rules(&["when = { op = 'rename', done = true }; do = 'power-loss'; keep = 'torn:3'"]);
    let rename = file("a", Op::Rename, "f");
    let Decision::Now(Outcome::ReportDone(ticket)) = scheduler.decide(&rename, ms(0)) else {
        panic!("no report")
    };
    assert_eq!(scheduler.pop_order(), None);

    let done = Event { detail: Detail::Done { ticket }, ..rename };
    let Decision::Held(held) = scheduler.decide(&done, ms(1)) else { panic!("not held") };
    let crash = Crash::PowerLoss("torn:3".parse().unwrap());
    let strike = Strike { blow: Blow::Crash(crash), on: None, span: Span::Instant };
    assert_eq!(
        orders(&mut scheduler),
        [Order::Strike { strike, origin: Some("a".into()), outage: None }, Order::Release(held)]
    );
    scheduler.unhold(held, ms(2));
    assert_eq!((scheduler.next_deadline(), scheduler.decide(&done, ms(3))), (None, PROCEED));
    assert_eq!(scheduler.report().tally.events(Layer::Fs), 1);
}

#[test]
fn minor_operations_are_touched_only_by_name() {
    let lookup = file("a", Op::Lookup, "f");
    assert_eq!(random(1, "1ms", 1.0, &[Fault::IoError]).decide(&lookup, ms(0)), PROCEED);
    assert_eq!(with_rules(&["when = { path = 'f' }; do = 'io-error'"]).decide(&lookup, ms(0)), PROCEED);
    assert_eq!(with_rules(&["when = { op = 'lookup' }; do = 'io-error'"]).decide(&lookup, ms(0)), FAIL);
}

#[test]
fn reads_are_watched_only_where_something_could_act_on_them() {
    let watched = |scheduler: Scheduler| ["f", "g"].map(|target| scheduler.watches("a", Op::Read, target));
    let exact = "when = { node = 'a', op = 'read', target = 'f', nth = 2 }; do = 'io-error'";
    assert_eq!(watched(with_rules(&[exact])), [true, false]);
    assert_eq!(watched(with_rules(&["when = { op = 'write' }; do = 'io-error'"])), [false, false]);
    assert_eq!(
        watched(with_rules(&["when = { op = 'write' }; do = { hold = '1s' }; until = { op = 'read' }"])),
        [true, true]
    );
    assert_eq!(watched(with_rules(&[]).learning(false)), [true, true]);
    assert_eq!(watched(random(1, "1ms", 0.0, &[])), [true, true]);
}

#[test]
fn times_count_from_the_start_of_the_workload_and_an_outage_is_lifted_once() {
    let mut scheduler = with_rules(&[
        "when = { after = '10ms' }; do = 'pause'; on = 'a'; for = '1s'; until = { node = 'b' }",
        "when = { after = '20ms', node = 'a', nth = 1 }; do = 'drop'",
    ]);
    scheduler.enter(Phase::Boot, ms(0));
    assert_eq!(scheduler.next_deadline(), None);
    scheduler.enter(Phase::Workload, ms(100));
    assert_eq!((scheduler.next_deadline(), scheduler.pop_due(ms(110))), (Some(ms(110)), None));
    let [Order::Strike { origin: None, outage: Some(outage), .. }] = orders(&mut scheduler)[..] else {
        panic!()
    };
    assert_eq!(scheduler.next_deadline(), Some(ms(1110)));

    assert_eq!(
        [119, 120, 121].map(|time| scheduler.decide(&send("a", "b"), ms(time))),
        [PROCEED, DROP, PROCEED]
    );
    assert_eq!(scheduler.decide(&send("b", "a"), ms(130)), PROCEED);
    assert_eq!((scheduler.pop_due(ms(131)), scheduler.idle(ms(150))), (Some(outage), ms(19)));
    scheduler.unhold(outage, ms(160));
    assert_eq!((orders(&mut scheduler), scheduler.disturbed(ms(200))), (vec![Order::Lift(outage)], ms(21)));
}

#[test]
fn a_condition_on_a_held_event_lasts_as_long_as_the_hold() {
    let mut scheduler = with_rules(&[
        "when = { op = 'write' }; do = { hold = '10ms' }",
        "when = { op = 'send', while_held = { path = 'wal' } }; do = 'drop'",
    ]);
    let mut after_write = |path, time| {
        assert!(matches!(scheduler.decide(&file("a", Op::Write, path), ms(time)), Decision::Held(_)));
        let during = scheduler.decide(&send("a", "b"), ms(time + 5));
        scheduler.pop_due(ms(time + 10)).unwrap();
        [during, scheduler.decide(&send("a", "b"), ms(time + 10))]
    };
    assert_eq!([after_write("db", 0), after_write("wal", 20)], [[PROCEED, PROCEED], [DROP, PROCEED]]);
}

#[test]
fn outages_start_with_the_busiest_node_keep_to_what_is_allowed_and_reach_every_shape() {
    let mut scheduler = with_rules(&[]);
    for node in ["a", "b", "c", "c", "d", "e", "client"] {
        assert_eq!(scheduler.decide(&send(node, "x"), ms(0)), PROCEED);
    }
    let nodes = Vec::from(["a", "b", "c", "d", "e"].map(String::from));
    let cast = Cast { nodes: nodes.clone(), servers: nodes, client: "client".into() };
    let allowed = [Fault::Kill, Fault::Partition];
    let mut planner = OutagePlanner::new(&scheduler.report().classes, ms(1000), cast, &allowed);
    let rules: Vec<Rule> = (0..300).flat_map(|seed| planner.propose(seed)).collect();
    assert!(rules[0].to_string().starts_with("cut c off from a, b, d and e at client's 1st send"));
    for rule in &rules {
        assert!(rule.action.fault().is_none_or(|fault| allowed.contains(&fault)));
        assert!(rule.time.map_or(rule.action != Action::Partition, |time| time.0 <= ms(6000)));
        assert_eq!(toml::from_str::<Rule>(&toml::to_string(rule).unwrap()).unwrap(), *rule);
    }
    let size =
        |names: &Option<orchestrator_core::Names>| names.as_ref().map_or(0, |names| names.patterns().count());
    for sides in [(1, 4), (2, 3), (2, 2), (3, 0), (5, 0)] {
        assert!(rules.iter().any(|rule| (size(&rule.on), size(&rule.from)) == sides), "{sides:?}");
    }
    assert!(rules.iter().any(|rule| rule.reject) && rules.iter().any(|rule| rule.one_way.is_some()));
}

#[test]
fn no_event_gets_in_before_a_strike() {
    let mut scheduler = with_rules(&["when = { op = 'send', nth = 1 }; do = 'partition'"]);
    let events = [send("a", "b"), send("a", "b"), file("b", Op::Fsync, "wal")];
    let [Decision::Held(first), Decision::Held(second), Decision::Held(third)] =
        events.map(|event| scheduler.decide(&event, ms(0)))
    else {
        panic!()
    };
    assert_eq!((orders(&mut scheduler).pop(), scheduler.pop_due(ms(5))), (Some(Order::Release(first)), None));
    scheduler.unhold(first, ms(6));
    assert_eq!([(); 3].map(|()| scheduler.pop_due(ms(6))), [Some(second), Some(third), None]);
    assert_eq!((scheduler.decide(&events[0], ms(7)), scheduler.report().tally.held), (PROCEED, 0));
}

#[test]
fn a_call_of_sync_waits_for_a_strike_even_after_the_thaw() {
    let mut scheduler = with_rules(&["when = { op = 'send' }; do = 'power-loss'"]);
    let Decision::Held(strike) = scheduler.decide(&send("a", "b"), ms(0)) else { panic!() };
    scheduler.thaw(ms(1));
    assert_eq!(scheduler.decide(&file("b", Op::Fsync, "wal"), ms(2)), PROCEED);
    let Decision::Held(sync) = scheduler.decide(&file("a", Op::Sync, ""), ms(2)) else { panic!() };
    scheduler.unhold(strike, ms(3));
    assert_eq!(scheduler.pop_due(ms(3)), Some(sync));
}

fn thread<'a>(name: &'a str, op: Op, target: &'a str) -> Event<'a> {
    Event { node: "a", op, target, detail: Detail::Thread { name } }
}

#[test]
fn idleness_ends_only_the_shortest_thread_hold_that_waits_for_something() {
    let mut scheduler = with_rules(&[
        "when = { op = 'start', target = 'fixed' }; do = { hold = '10ms' }",
        "when = { op = 'start', target = 'late' }; do = { hold = '30ms' }; until = { op = 'idle' }",
        "when = { op = 'start', target = 'early' }; do = { hold = '20ms' }; until = { op = 'exit' }",
    ]);
    let [_, late, early] =
        ["fixed", "late", "early"].map(|name| scheduler.decide(&thread(name, Op::Start, name), ms(0)));
    for expected in [Some(early), Some(late), None] {
        scheduler.decide(&thread("", Op::Idle, ""), ms(1));
        assert_eq!(scheduler.pop_due(ms(1)).map(Decision::Held), expected);
        assert_eq!(scheduler.pop_due(ms(1)), None);
    }
}

#[test]
fn a_place_is_awaited_in_its_thread_until_its_last_arrival() {
    let mut scheduler =
        with_rules(&["when = { op = 'reach', target = 'f', caller = 'p.1', nth = 2 }; do = 'demote'"]);
    let (own, other) = (thread("p.1", Op::Reach, "f"), thread("p.2", Op::Reach, "f"));
    assert!(scheduler.awaits(&own) && !scheduler.awaits(&other));
    let fates = [own, other, own].map(|event| scheduler.decide(&event, ms(0)));
    assert_eq!(fates, [PROCEED, PROCEED, Decision::Now(Outcome::Demote)]);
    assert!(!scheduler.awaits(&own));
}
