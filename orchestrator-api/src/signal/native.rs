//! The events of nmz's own inspectors. Each takes Namazu's nearest shape, and travels whole under one more key.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use orchestrator_core::{Detail, Event, Op, Outcome};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Signal, compose};

pub const KEY: &str = "nmz";

/// What an action holds under [`KEY`].
#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    pub held: bool,
}

pub fn pack(event: &Event<'_>) -> Value {
    let mut whole = json!(event);
    let (class, option) = match event.detail {
        Detail::File { path, .. } => {
            let moment = if matches!(event.op, Op::Read | Op::Opendir) { "post" } else { "pre" };
            let path = if path == "." { "" } else { path };
            ("FilesystemEvent", json!({ "op": format!("{moment}-{}", event.op), "path": path }))
        }
        Detail::Packet { sender, receiver, opening, .. } => {
            // An event borrows its bytes, which it can from a string but not from a list.
            whole["detail"]["Packet"]["opening"] = BASE64_STANDARD.encode(opening).into();
            let [from, to] = [sender, receiver].map(|end| format!("entity-{end}"));
            (
                "PacketEvent",
                json!({ "src_entity": from, "dst_entity": to, "message": format!("{} {}", event.op, event.target) }),
            )
        }
        // The event has no ids, so threads go by their places in the set.
        Detail::ThreadSet { threads, .. } => {
            ("ProcSetEvent", json!({ "procs": Vec::from_iter((0..threads).map(|place| place.to_string())) }))
        }
        _ => ("NopEvent", json!({})),
    };
    let mut json = compose(class, event.node, true, option);
    json[KEY] = whole;
    json
}

impl Signal {
    pub(crate) fn is_native(&self) -> bool {
        self.json.get(KEY).is_some()
    }

    pub(super) fn unpack<T>(&self, take: impl FnOnce(Event<'_>) -> Result<T>) -> Result<T> {
        let bytes;
        let mut event = Event::deserialize(&self.json[KEY])
            .context("the key `nmz` holds no event of this version; use one build of nmz for both ends")?;
        if let Detail::Packet { opening, .. } = &mut event.detail {
            bytes = BASE64_STANDARD.decode(*opening).context("a packet's opening is not base64")?;
            *opening = &bytes;
        }
        take(event)
    }
}
