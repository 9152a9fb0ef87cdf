//! What the search and replay build on: messages, leaders, lulls and orders.

use std::collections::HashSet;
use std::time::Duration;

use orchestrator_core::policy::{Allowed, Choice, Greedy, Scatterer};
use orchestrator_core::{Action, Course, Decision, Detail, Event, Leader, Op, Order, Rule, Scheduler};

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn say<'a>(node: &'a str, to: &'a str, words: &'a str) -> Event<'a> {
    let (opening, length) = (words.as_bytes(), words.len() as u32);
    let detail = Detail::Packet { to, port: None, length, sender: node, receiver: to, opening };
    Event { node, op: Op::Send, target: to, detail }
}

fn scheduler(policy: Choice, seed: u64, rules: &[&str], leader: Option<Leader>) -> Scheduler {
    let rules = rules.iter().map(|rule| toml::from_str(&rule.replace("; ", "\n")).unwrap()).collect();
    let nodes = Vec::from(["db1", "db2", "db3"].map(String::from));
    let policy = policy.build(Allowed { victims: nodes.clone(), ..Allowed::default() });
    Scheduler::cast(seed, policy, rules, vec![nodes], leader).recording()
}

fn is_held(scheduler: &mut Scheduler, event: Event) -> bool {
    matches!(scheduler.decide(&event, ms(0)), Decision::Held(_))
}

fn course_of(events: &[Event]) -> Course {
    let mut plain = scheduler(Choice::Dumb, 0, &[], None);
    (0..).zip(events).for_each(|(time, event)| drop(plain.decide(event, Duration::from_micros(time * 100))));
    plain.report().course
}

#[test]
fn a_message_is_counted_apart_from_the_heartbeats_around_it() {
    for heartbeats in [0, 7, 500] {
        let rule = "when = { node = 'db1', op = 'send', target = 'db2', message = 'COMMIT', nth = 2 }; do.hold = '1s'";
        let mut scheduler = scheduler(Choice::Dumb, 0, &[rule], None);
        let held = [1, 2, 3].map(|_| {
            assert!((0..heartbeats).all(|_| !is_held(&mut scheduler, say("db1", "db2", "BEAT 17"))));
            is_held(&mut scheduler, say("db1", "db2", "41 COMMIT k3"))
        });
        assert_eq!(held, [false, true, false]);
    }
}

#[test]
fn rules_follow_whichever_node_leads() {
    let rule =
        "when = { node = 'db2', op = 'send', target = 'db1', message = 'PURGE', nth = 1 }; do.hold = '1s'";
    let run = |given: Option<Leader>, [leader, first, second]: [&str; 3]| {
        let mut scheduler = scheduler(Choice::Dumb, 0, &[rule], given);
        for follower in [first, second, first, second] {
            assert!(!is_held(&mut scheduler, say(leader, follower, "BEAT")));
            assert!(!is_held(&mut scheduler, say(follower, leader, "ACK")));
        }
        let held = [first, second].map(|follower| is_held(&mut scheduler, say(leader, follower, "PURGE")));
        (held, scheduler.report())
    };
    let (held, original) = run(None, ["db2", "db1", "db3"]);
    assert_eq!((held, original.leader.as_ref().map(|leader| &*leader.node)), ([true, false], Some("db2")));

    assert_eq!(run(None, ["db1", "db2", "db3"]).0, [false, false]);
    for (nodes, stand_in) in [
        (["db1", "db2", "db3"], Some("db1")),
        (["db3", "db1", "db2"], Some("db3")),
        (["db2", "db1", "db3"], None),
    ] {
        let (held, report) = run(original.leader.clone(), nodes);
        assert_eq!((held, report.stand_in.as_deref(), report.rules[0].times), ([true, false], stand_in, 1));
    }
}

#[test]
fn a_rule_that_fired_before_there_was_a_leader_does_not_fire_again() {
    let leader = Some(Leader { node: "db1".into(), sends: "BEAT".to_owned().into() });
    let rule = "when = { node = 'db1', to = 'client', nth = 1 }; do.hold = '1s'";
    let mut scheduler = scheduler(Choice::Dumb, 0, &[rule], leader);
    let events = [say("db1", "client", "ok"), say("db2", "db3", "BEAT"), say("db2", "client", "ok")];
    assert_eq!(events.map(|event| is_held(&mut scheduler, event)), [true, false, false]);
    assert!(scheduler.report().rules[0].rule.to_string().starts_with("hold db1's"));
}

#[test]
fn to_be_first_with_what_all_send_is_not_to_lead() {
    let mut scheduler =
        scheduler(Choice::Dumb, 0, &["when = { op = 'send', nth = 1 }; do.hold = '1s'"], None);
    for (node, to) in [("db1", "db2"), ("db2", "db3"), ("db3", "db1")] {
        scheduler.decide(&say(node, to, "HELLO"), ms(0));
    }
    assert_eq!(scheduler.report().leader, None);
}

#[test]
fn a_strike_comes_at_the_end_of_its_hold_or_of_the_workload() {
    let end = Event { node: "db1", op: Op::End, target: "", detail: Detail::End };
    for ends_early in [false, true] {
        let mut scheduler = scheduler(
            Choice::Dumb,
            0,
            &["when = { op = 'send', nth = 1 }; hold = '50ms'; do = 'kill'"],
            None,
        );
        let Decision::Held(held) = scheduler.decide(&say("db1", "db2", "x"), ms(0)) else {
            panic!("not held")
        };
        assert!(!is_held(&mut scheduler, say("db1", "client", "ok")));
        assert_eq!((scheduler.pop_due(ms(49)), scheduler.pop_order()), (None, None));
        match ends_early {
            true => drop(scheduler.decide(&end, ms(49))),
            false => assert_eq!(scheduler.pop_due(ms(50)), None),
        }
        assert!(
            matches!(scheduler.pop_order(), Some(Order::Strike { origin: Some(node), .. }) if node == "db1")
        );
        assert_eq!(scheduler.pop_order(), Some(Order::Release(held)));
    }
}

#[test]
fn scattered_holds_reach_a_rare_message_among_thousands() {
    let mut events = vec![say("db1", "db2", "BEAT"); 5000];
    events[3333] = say("db1", "db2", "STATUS");
    let mut scatterer = Scatterer::new(&course_of(&events), ms(500), &[]);
    let holds_it = |seed: &u64| {
        let mut scheduler = scheduler(Choice::Scatter(scatterer.propose()), *seed, &[], None);
        let held = Vec::from_iter(events.iter().map(|event| is_held(&mut scheduler, *event)));
        assert!(held.iter().filter(|held| **held).count() < 100);
        held[3333]
    };
    assert!((0..100).filter(holds_it).count() >= 25);
}

#[test]
fn a_lull_ends_the_latest_hold_and_its_rule_says_how_long_that_was() {
    let words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"];
    let events = words.map(|word| say("client", "db1", word));
    let mut scheduler =
        scheduler(Choice::Scatter(Scatterer::new(&course_of(&events), ms(1), &[]).propose()), 1, &[], None);
    let ticket =
        |event| if let Decision::Held(ticket) = scheduler.decide(event, ms(0)) { Some(ticket) } else { None };
    let held = Vec::from_iter(events.iter().filter_map(ticket));

    assert_eq!((held.len() > 1, scheduler.next_deadline()), (true, Some(ms(3))));
    assert_eq!([ms(3), ms(3)].map(|now| scheduler.pop_due(now)), [held.last().copied(), None]);
    assert_eq!(scheduler.report().decisions.pop().unwrap().rule.action, Action::Hold(ms(3)));
}

#[test]
fn shuffle_releases_a_batch_together_and_in_any_order() {
    let order = |seed| {
        let mut scheduler = scheduler(Choice::Shuffle("10ms".parse().unwrap()), seed, &[], None);
        for (time, to) in (0..).zip(["db1", "db2", "db3"]) {
            scheduler.decide(&say("client", to, "put"), ms(4 * time));
        }
        assert_eq!(scheduler.pop_due(ms(9)), None);
        [(); 3].map(|()| scheduler.pop_due(ms(11)).unwrap())
    };
    assert_eq!(HashSet::<_>::from_iter((0..60).map(order)).len(), 6);
}

#[test]
fn replayable_delays_do_not_depend_on_the_order_of_arrival() {
    let delays = |seed, nodes: [&str; 3]| {
        let mut scheduler = scheduler(Choice::Replayable("0ms..9ms".parse().unwrap()), seed, &[], None);
        nodes.iter().for_each(|node| drop(scheduler.decide(&say(node, "client", "ok"), ms(0))));
        HashSet::<String>::from_iter(scheduler.report().decisions.iter().map(|fired| fired.rule.to_string()))
    };
    assert_eq!(delays(1, ["db1", "db2", "db3"]), delays(1, ["db3", "db1", "db2"]));
    assert_ne!(delays(1, ["db1", "db2", "db3"]), delays(2, ["db1", "db2", "db3"]));
}

#[test]
fn greedy_goes_deep_first_and_skips_the_orders_of_its_history() {
    let [a, b, c, d] = ["db1", "db2", "db3", "db4"].map(|node| say(node, "client", "ok"));
    let summary = |rules: &[Rule]| {
        let node = |trigger: &orchestrator_core::Trigger| trigger.node.as_ref().unwrap().to_string();
        Vec::from_iter(
            rules
                .iter()
                .map(|rule| format!("{} after {}", node(&rule.when), node(rule.until.as_ref().unwrap()))),
        )
    };
    let mut greedy = Greedy::new(Default::default(), &course_of(&[a, b, c, d]), ms(1));
    let first = greedy.propose();
    assert_eq!(summary(&first), ["db1 after db2"]);
    greedy.observe(first, &course_of(&[b, a, c, d]));
    assert_eq!(summary(&greedy.propose()), ["db1 after db2", "db3 after db4"]);

    let mut next = Greedy::new(greedy.orders, &course_of(&[a, b, c, d]), ms(1));
    assert_eq!(summary(&next.propose()), ["db2 after db3"]);
}
