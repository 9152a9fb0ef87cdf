//! What Namazu's server answers, less its bugs.

use base64::prelude::{BASE64_STANDARD, Engine};
use etherparse::PacketBuilder;
use orchestrator_api::Options;
use orchestrator_core::{Layer, Orchestrator};
use serde_json::{Value, json};

use crate::support::{HOLD_CALLS, Lab, Peer, event, with};

fn file(op: &str, path: &str) -> Value {
    event("FilesystemEvent", json!({ "op": op, "path": path }))
}

fn call() -> Value {
    event("JavaFunctionEvent", json!({ "function_name": "f", "function_event_type": "call" }))
}

#[test]
fn paths_and_methods() {
    let lab = Lab::new(&[]);
    let banner = format!("Hello Namazu! -- RESTInspectorHandler(pid={})\n", std::process::id());
    lab.ask("GET", "/", "").is(200, &banner).has("Content-Type: text/plain; charset=utf-8");
    for (method, path) in [
        ("GET", "/api/v3"),
        ("GET", "/api/v3/events/e/u"),
        ("POST", "/api/v3/control?op=nope"),
        ("GET", "/api/v3/control?op=enableOrchestration"),
        ("POST", "/api/v3/actions/e"),
    ] {
        lab.ask(method, path, "").is(404, "404 page not found\n").has("X-Content-Type-Options: nosniff");
    }
    lab.ask("GET", "/api/v3/actions/e/", "")
        .is(301, "<a href=\"/api/v3/actions/e\">Moved Permanently</a>.\n\n")
        .has("Location: /api/v3/actions/e");
}

#[test]
fn an_action_stays_until_it_is_deleted() {
    let lab = Lab::new(&[]);
    lab.post(&event("PacketEvent", json!({}))).json();
    let first = lab.ask("GET", "/api/v3/actions/e", "").json();
    let uuid = first["uuid"].as_str().unwrap();
    let expected = json!({
        "class": "EventAcceptanceAction", "entity": "e", "event_uuid": "u1", "option": {}, "type": "action", "uuid": uuid,
    });
    assert_eq!((&first, lab.take()), (&expected, expected.clone()));
    assert_eq!(lab.ask("DELETE", &format!("/api/v3/actions/e/{uuid}"), "").json(), json!({}));
    lab.cycle(&with(call(), "uuid", "u2"));
}

#[test]
fn a_bad_event_is_refused_with_its_cause() {
    let (lab, good) = (Lab::new(&[]), with(event("PacketEvent", json!({})), "uuid", "u2"));
    let changed = |key, value: &str| with(good.clone(), key, value).to_string();
    for (body, cause) in [
        (changed("uuid", "zz"), "uuid mismatch: u2 vs zz\n"),
        ("{".into(), "unexpected end of JSON input\n"),
        (changed("class", "Foo"), "Unknown class \"Foo\"\n"),
        ("{}".into(), "bad json: `class`"),
        ("[]".into(), "bad json: `class`"),
        ("[".repeat(10_000), "bad json"),
        (r#"{"class":"PacketEvent"}"#.into(), "`uuid`"),
        (r#"{"class":"PacketEvent","uuid":"u2"}"#.into(), "`entity`"),
        (changed("entity", "a\nb"), "control character"),
        (changed("replay_hint", &"x".repeat(5000)), "over 4096 bytes"),
        (changed("class", "NopAction"), "only events"),
        (changed("class", "ShellAction"), "only events"),
        (changed("nmz", "?"), "one build of nmz"),
    ] {
        lab.ask("POST", "/api/v3/events/e/u2", &body).is(500, cause);
    }
    assert!(lab.seen.is_empty());
}

#[test]
fn a_log_event_gets_no_action_and_a_newer_get_displaces_an_older() {
    let lab = Lab::new(&[]);
    let log = with(
        event("LogEvent", json!({ "src_entity": "entity-127.0.0.1:5", "message": "hi" })),
        "deferred",
        false,
    );
    lab.post(&log).json();
    lab.post(&with(log, "entity", "_namazu_invalid_entity_id")).json();
    assert_eq!([lab.next(), lab.next()], [0; 2].map(|_| ("e log".into(), "Log { line: \"hi\" }".into())));

    let (done, ended) = crossbeam_channel::unbounded();
    for mut peer in [0; 2].map(|_| lab.send("GET", "/api/v3/actions/e", "", "")) {
        let done = done.clone();
        std::thread::spawn(move || done.send(peer.reply()));
    }
    ended.recv().unwrap().is(500, "could not get action\n");
    lab.post(&with(call(), "uuid", "u9")).json();
    assert_eq!(ended.recv().unwrap().json()["event_uuid"], "u9");
}

#[test]
fn events_pass_unseen_while_orchestration_is_disabled() {
    let lab = Lab::new(&["{ when = { op = 'mkdir' }, do = 'io-error' }"]);
    for (op, class) in [("disable", "EventAcceptanceAction"), ("enable", "FilesystemFaultAction")] {
        lab.ask("POST", &format!("/api/v3/control?op={op}Orchestration"), "")
            .is(200, "")
            .has("Content-Length: 0");
        assert_eq!(lab.cycle(&file("pre-mkdir", "d"))["class"], class);
    }
    assert_eq!(lab.local.report().tally.events(Layer::Fs), 1);
}

#[test]
fn each_class_of_event_gets_a_stable_name() {
    let lab = Lab::new(&[]);
    let python =
        json!({ "src_entity": "entity-zk1", "dst_entity": "entity-zk2", "message": { "type": "vote" } });
    let returned = json!({
        "function_name": "work", "function_event_type": "return", "thread_name": "main", "params": { "a": "1", "b": "x" },
    });
    for (event, class, detail) in [
        (file("pre-mkdir", "d"), "e mkdir d", "path: \"d\""),
        (file("post-opendir", ""), "e opendir", "path: \"\""),
        (file("post-read", "log.1700"), "e read log.#", "log.1700"),
        (file("pre-fsync", "d/f"), "e fsync d/f", ""),
        (file("pre-rmdir", "d"), "e rmdir d", ""),
        (file("pre-write", "f"), "e write f", ""),
        (with(event("PacketEvent", python), "replay_hint", "h"), "e send zk2 by zk1 [hint h]", "length: 15"),
        (
            with(event("JavaFunctionEvent", returned), "type", "action"),
            "e return work",
            "\"main\", text: \"a=1, b=x\"",
        ),
        (with(call(), "class", "CFunctionEvent"), "e call f", ""),
    ] {
        assert_eq!(lab.cycle(&event)["class"], "EventAcceptanceAction");
        let seen = lab.next();
        assert!(seen.0 == class && seen.1.contains(detail), "{seen:?}");
    }
    for unnamed in [event("NopEvent", json!(7)), file("pre-nothing", "")] {
        assert_eq!(lab.cycle(&unnamed)["class"], "EventAcceptanceAction");
    }
    assert!(lab.seen.is_empty());
}

#[test]
fn frames_are_named_without_their_ephemeral_ports() {
    let lab = Lab::new(&["{ when = { op = 'connect', port = 7000 }, do = 'drop' }"]);
    let ip = || PacketBuilder::ipv4([127, 0, 0, 1], [127, 0, 0, 1], 64);
    macro_rules! frame {
        ($builder:expr, $payload:expr) => {{
            let mut frame = [[0xff; 6], [0; 6]].concat();
            frame.extend([8, 0]);
            $builder.write(&mut frame, $payload).unwrap();
            frame
        }};
    }
    let two_hosts = PacketBuilder::ipv6(1u128.to_be_bytes(), 2u128.to_be_bytes(), 9);
    for (frame, class) in [
        (frame!(ip().tcp(54870, 7000, 1, 9).syn(), b""), "e connect 127.0.0.1:7000"),
        (frame!(ip().tcp(7000, 54870, 1, 9).syn().ack(2), b""), "e accept 127.0.0.1 from :7000"),
        (frame!(ip().tcp(54864, 7000, 1, 9).ack(2), b"hi"), "e send 127.0.0.1:7000"),
        (frame!(ip().tcp(54864, 7000, 1, 9).fin(), b""), "e close 127.0.0.1:7000"),
        (frame!(ip().tcp(40000, 54864, 1, 9).rst(), b""), "e reset 127.0.0.1:#"),
        (frame!(ip().udp(48898, 7000), b"udp"), "e send 127.0.0.1:7000/udp"),
        (frame!(two_hosts.tcp(54864, 80, 1, 9), b"x"), "e send [::2]:80 by [::1]"),
    ] {
        let unknown = "_namazu_unknown_entity";
        let option =
            json!({ "bytes": BASE64_STANDARD.encode(frame), "src_entity": unknown, "dst_entity": unknown });
        let action = if class.contains("connect") { "PacketFaultAction" } else { "EventAcceptanceAction" };
        assert_eq!(lab.cycle(&event("PacketEvent", option))["class"], action);
        assert_eq!(lab.next().0, class);
    }
}

#[test]
fn threads_get_attributes_and_are_put_back_once() {
    let set = with(event("ProcSetEvent", json!({ "procs": ["11195", "9190", "11200"] })), "deferred", false);
    for (policy, number, flags) in [("mild", 3, 0), ("extreme", 2, 0), ("dirichlet", 6, 1)] {
        let lab = Lab::new(&[&format!(
            "{{ when = {{ op = 'threads', nth = 1 }}, do = {{ schedule = '{policy}' }} }}"
        )]);
        let [first, second, third] = [0; 3].map(|_| {
            let action = lab.cycle(&set);
            assert_eq!(action["class"], "ProcSetSchedAction");
            action["option"]["attrs"].as_object().unwrap().clone()
        });
        assert_eq!(Vec::from_iter(first.keys()), ["11195", "11200", "9190"]);
        let chosen = first.values().find(|attributes| attributes["Policy"] == number).unwrap();
        assert_eq!(chosen["Flags"], flags);
        assert_eq!(chosen["Priority"] != 0, policy == "extreme");
        assert_eq!([&chosen["Deadline"], &chosen["Period"]], [&json!(flags * 1_000_000); 2]);
        let own = json!({ "Policy": 0, "Flags": 0, "Nice": 0, "Priority": 0, "Runtime": 0, "Deadline": 0, "Period": 0 });
        assert_eq!((Vec::from_iter(second.values()), third.len()), (vec![&own; 3], 0));
    }
}

#[test]
fn a_rule_about_a_finished_operation_holds_it_at_once() {
    let lab = Lab::new(&["{ when = { op = 'read', done = true }, do = { hold = '1ms' } }"]);
    lab.cycle(&file("post-read", "f"));
    assert_eq!(lab.local.report().tally.held, 1);
}

#[test]
fn a_held_event_is_overtaken_and_calm_releases_it() {
    let lab = Lab::with(&[HOLD_CALLS], Some("db1"), Options::default());
    lab.post(&with(call(), "uuid", "held")).json();
    assert_eq!(lab.next().0, "db1 call f");
    lab.cycle(&file("pre-mkdir", "d"));
    lab.local.calm();
    assert_eq!(lab.take()["event_uuid"], "held");
}

#[test]
fn dropping_the_endpoints_leaves_nobody_waiting() {
    let mut lab = Lab::new(&[HOLD_CALLS]);
    let idle = lab.send("GET", "/api/v3/actions/idle", "", "");
    let mut waiting = lab.send("GET", "/api/v3/actions/e", "", "");
    lab.post(&call()).json();
    lab.endpoints = None;
    assert_eq!(waiting.reply().json()["class"], "EventAcceptanceAction");
    assert_eq!([idle, waiting].map(Peer::rest), [b""; 2]);
}
