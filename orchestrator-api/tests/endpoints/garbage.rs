//! Seeded damage to good messages: each gets an answer or an error, and the server lives on.

use std::net::Shutdown;

use base64::prelude::{BASE64_STANDARD, Engine};
use etherparse::PacketBuilder;
use orchestrator_core::{Dice, Op};
use serde_json::{Value, json};

use crate::support::{Lab, Peer, ack, event, function, nested, request, with};

const ROUNDS: usize = 1500;

fn damage(bytes: &mut Vec<u8>, dice: &mut Dice) {
    let place = dice.below(bytes.len() as u64) as usize;
    match dice.below(3) {
        0 => bytes.truncate(place),
        _ => bytes[place] = dice.roll() as u8,
    }
}

fn replace_a_part(value: &mut Value, dice: &mut Dice) {
    match value.as_object_mut().filter(|object| !object.is_empty() && dice.chance(0.9)) {
        Some(object) => {
            let index = dice.below(object.len() as u64) as usize;
            replace_a_part(object.values_mut().nth(index).unwrap(), dice);
        }
        None => {
            let parts =
                json!([null, -1, 1e99, "", "é:é", ":", "entity-:99999", [[]], ["1", 2], { "": {} }, true]);
            *value = dice.pick(parts.as_array().unwrap()).unwrap().clone();
        }
    }
}

#[test]
fn any_json_is_answered_or_refused() {
    let lab = Lab::new(&[
        "{ when = { op = 'threads' }, do = { schedule = 'dirichlet' } }",
        "{ when = { nth = 9 }, do = { hold = '1ms' } }",
    ]);
    let (mut dice, mut taken) = (Dice::new(1), 0);
    for _ in 0..ROUNDS {
        let mut frame = Vec::new();
        PacketBuilder::ethernet2([0; 6], [0; 6])
            .ipv4([1; 4], [2; 4], 9)
            .tcp(5, 6, 7, 8)
            .write(&mut frame, b"hi")
            .unwrap();
        damage(&mut frame, &mut dice);
        let details = [
            json!("End"),
            json!({ "Done": { "ticket": dice.below(9) } }),
            json!({ "ThreadSet": { "threads": dice.below(3), "millicores": u32::MAX } }),
            json!({ "Packet": { "to": "", "port": 1, "length": 1, "sender": "", "receiver": "", "opening": "AA==" } }),
        ];
        let native =
            json!({ "node": "n", "op": dice.pick(Op::ALL), "target": "", "detail": dice.pick(&details) });
        let events = [
            event(
                "PacketEvent",
                json!({ "bytes": BASE64_STANDARD.encode(frame), "src_entity": "entity-a:1" }),
            ),
            event("FilesystemEvent", json!({ "op": "pre-fsync", "path": "tmp.é1" })),
            event("ProcSetEvent", json!({ "procs": ["1", "1"] })),
            event("JavaFunctionEvent", json!({ "function_name": "f", "params": { "a": "1" } })),
            with(event("NopEvent", json!({})), "nmz", native),
        ];
        let mut event = dice.pick(&events).unwrap().clone();
        (0..dice.below(3)).for_each(|_| replace_a_part(&mut event, &mut dice));
        let reply = lab.ask("POST", "/api/v3/events/e/u1", &event.to_string());
        assert!([200, 500].contains(&reply.status), "{event}");
        if reply.status == 200
            && event["entity"] == "e"
            && (event["deferred"] == true || event["class"] == "ProcSetEvent")
        {
            assert_eq!(lab.take()["event_uuid"], "u1", "{event}");
            taken += 1;
        }
    }
    assert!((ROUNDS / 3..ROUNDS * 9 / 10).contains(&taken), "{taken}");
}

#[test]
fn any_frame_is_answered_or_refused() {
    let (lab, mut dice) = (Lab::new(&[]), Dice::new(2));
    let good = request(
        "a",
        1,
        1,
        &[function(1, "f"), nested(10, [nested(1, "main"), nested(5, nested(1, "k"))].concat())],
    );
    let refused = (0..ROUNDS).filter(|_| {
        let mut bytes = good.clone();
        damage(&mut bytes, &mut dice);
        let peer = Peer::says(lab.protobuf, &bytes);
        peer.0.get_ref().shutdown(Shutdown::Write).unwrap();
        let reply = peer.rest();
        assert_eq!(reply.is_empty(), bytes.is_empty(), "{bytes:?}");
        reply.ends_with(&[8, 2])
    });
    assert!(refused.count() > ROUNDS / 2);
    assert_eq!(Peer::says(lab.protobuf, good).take(8), ack(1));
}
