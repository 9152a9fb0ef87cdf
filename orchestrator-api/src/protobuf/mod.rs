//! Namazu's protocol for function events: frames of a little-endian `u32` length and that many bytes of protobuf.

mod messages;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc::{self, OwnedPermit, Receiver, Sender};
use tokio::time::timeout;

use self::messages::{ACK, CALL, ERROR, EVENT, EXIT, Event, INITIATION, RETURN, Request, Response};
use crate::endpoints::Port;
use crate::hub::Debt;
use crate::{LARGEST_MESSAGE, MOST_OWED, PATIENCE, Signal};

const MOST_RUNNING: usize = 10_000;

type Reply = (Response, Option<Debt>);

/// The entities that have spoken and not reported their exit, each with its socket's node.
#[derive(Default)]
pub struct Roll(Mutex<HashSet<(Option<String>, String)>>);

pub async fn serve(mut stream: TcpStream, port: Arc<Port>) -> TcpStream {
    let (reader, writer) = stream.split();
    let (replies, queued) = mpsc::channel(MOST_OWED);
    let listen = async move {
        if let Err(error) = listen(BufReader::new(reader), &replies, &port).await {
            log::warn!("dropped a protobuf client: {error:#}");
            let _ = replies.send((Response { result: ERROR, id: None }, None)).await;
        }
    };
    tokio::join!(listen, write(writer, queued));
    stream
}

async fn listen(mut reader: BufReader<ReadHalf<'_>>, replies: &Sender<Reply>, port: &Port) -> Result<()> {
    // A client may be silent for any time, and leave in any way, but not in the middle of a frame.
    while reader.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty()) {
        let frame = timeout(PATIENCE, read(&mut reader)).await;
        let frame = frame.ok().with_context(|| format!("a frame took over {PATIENCE:?}"))??;
        let Ok(reply) = replies.clone().reserve_owned().await else { break };
        handle(Request::decode(&frame[..])?, reply, port)?;
    }
    Ok(())
}

async fn read(reader: &mut BufReader<ReadHalf<'_>>) -> Result<Vec<u8>> {
    let length = reader.read_u32_le().await? as usize;
    // This also ends a web page's request, since any four letters make a larger number.
    ensure!(length <= LARGEST_MESSAGE, "a frame of {length} bytes is over the limit of {LARGEST_MESSAGE}");
    let mut frame = vec![0; length];
    reader.read_exact(&mut frame).await?;
    Ok(frame)
}

fn handle(request: Request, reply: OwnedPermit<Reply>, port: &Port) -> Result<()> {
    let Request { entity, kind, id, event, java } = request;
    let acknowledge = move |debt| drop(reply.send((Response { result: ACK, id: Some(id) }, debt)));
    let (moment, function) = match (kind, event) {
        (EVENT, Some(Event { kind: CALL, called: Some(function), .. })) => ("call", function),
        (EVENT, Some(Event { kind: RETURN, returned: Some(function), .. })) => ("return", function),
        (EVENT, Some(Event { kind: EXIT, .. })) => return note(port, entity, false),
        (INITIATION, _) => return note(port, entity, true).map(|()| acknowledge(None)),
        _ => bail!("a message is neither a call, a return, an exit nor an initiation"),
    };
    let mut option = json!({ "function_name": function.name, "function_event_type": moment });
    if let Some(java) = java {
        option["thread_name"] = java.thread.into();
        option["params"] = java.params.into_iter().map(|param| (param.name, param.value)).collect();
    }
    let signal = Signal::compose("JavaFunctionEvent", &entity, true, option)?;
    note(port, entity, true)?;
    port.hub.decide(signal, port.node.as_deref(), |_, debt| acknowledge(Some(debt)))
}

fn note(port: &Port, entity: String, is_running: bool) -> Result<()> {
    crate::signal::check_name("entity", &entity)?;
    let (mut running, name) = (port.hub.roll.0.lock(), (port.node.clone(), entity));
    running.remove(&name);
    if is_running {
        ensure!(running.len() < MOST_RUNNING, "{MOST_RUNNING} entities at once are the limit");
        running.insert(name);
    } else if running.is_empty() {
        port.hub.options.on_all_exited.iter().for_each(|tell| tell());
    }
    Ok(())
}

async fn write(mut writer: WriteHalf<'_>, mut queued: Receiver<Reply>) {
    while let Some((response, _debt)) = queued.recv().await {
        let frame = [&(response.encoded_len() as u32).to_le_bytes()[..], &response.encode_to_vec()].concat();
        if writer.write_all(&frame).await.is_err() || response.result == ERROR {
            break;
        }
    }
}
