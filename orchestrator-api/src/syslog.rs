//! Each datagram is one log event, whose node is the sender's address.

use std::sync::{Arc, Once};

use serde_json::json;
use tokio::net::UdpSocket;

use crate::Signal;
use crate::endpoints::Port;

pub async fn serve(socket: UdpSocket, port: Arc<Port>) {
    let (mut buffer, warning) = (vec![0; u16::MAX.into()], Once::new());
    loop {
        // An error is about one datagram only.
        let Ok((length, sender)) = socket.recv_from(&mut buffer).await else { continue };
        let Some(line) = line_in(&buffer[..length]) else {
            warning.call_once(|| {
                log::warn!("ignoring datagrams that are neither syslog nor text, as from {sender}")
            });
            continue;
        };
        let option = json!({ "src_entity": format!("entity-{sender}"), "message": line });
        let decided = Signal::compose("LogEvent", &sender.ip().to_canonical().to_string(), false, option)
            .and_then(|signal| port.hub.decide(signal, port.node.as_deref(), |_, _| ()));
        if let Err(error) = decided {
            log::warn!("lost a syslog message: {error:#}");
        }
    }
}

/// A web page can put words of its own into STUN and QUIC datagrams, but cannot make one pass this.
fn line_in(datagram: &[u8]) -> Option<String> {
    (datagram.starts_with(b"<") || str::from_utf8(datagram).is_ok())
        .then(|| String::from_utf8_lossy(datagram).trim_end_matches('\0').trim().to_owned())
}
