//! One thread serves every socket, and never waits for a client.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{Backlog, listen, setsockopt, sockopt};
use orchestrator_core::Orchestrator;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use crate::hub::{Hub, Options};
use crate::{protobuf, rest, syslog};

/// On each socket. Further clients are turned away.
const MOST_CONNECTIONS: usize = 4096;
/// A host that acknowledges nothing for this many seconds has vanished.
const SILENCE: u32 = 30;
/// How long clients get to take their last answers.
const FAREWELL: Duration = Duration::from_millis(500);
/// Only a leaving client cures a lack of descriptors.
const RETRY: Duration = Duration::from_secs(1);

/// A bound socket, of any network namespace, and what is spoken on it.
pub enum Transport {
    Rest(TcpListener),
    Protobuf(TcpListener),
    Syslog(UdpSocket),
}

impl Transport {
    pub fn address(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Rest(listener) | Self::Protobuf(listener) => listener.local_addr(),
            Self::Syslog(socket) => socket.local_addr(),
        }
    }

    /// Where clients find it, for people.
    pub fn describe(&self) -> io::Result<String> {
        let address = self.address()?;
        Ok(match self {
            Self::Rest(_) => format!("REST on http://{address}{}", rest::ROOT),
            Self::Protobuf(_) => format!("protobuf on {address}"),
            Self::Syslog(_) => format!("syslog on {address}"),
        })
    }
}

pub struct Socket {
    pub transport: Transport,
    /// The node of all its events, in place of their entities.
    pub node: Option<String>,
}

impl From<Transport> for Socket {
    fn from(transport: Transport) -> Self {
        Self { transport, node: None }
    }
}

/// Dropping it [calms](Orchestrator::calm) the orchestrator, gives clients up to half a second to take
/// their answers, and closes every socket.
pub struct Endpoints {
    orchestrator: Arc<dyn Orchestrator>,
    /// Closing the channel ends the thread.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

/// What the clients of one socket share.
pub(crate) struct Port {
    pub hub: Arc<Hub>,
    pub node: Option<String>,
}

impl Endpoints {
    pub fn start(
        orchestrator: Arc<dyn Orchestrator>,
        sockets: impl IntoIterator<Item = Socket>,
        options: Options,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let hub = Arc::new(Hub::new(Arc::clone(&orchestrator), options));
        for Socket { transport, node } in sockets {
            let _inside = runtime.enter();
            open(transport, Arc::new(Port { hub: Arc::clone(&hub), node }))
                .context("cannot serve a socket")?;
        }
        let (stop, stopped) = oneshot::channel();
        let serve = async move {
            let _ = stopped.await;
            let deadline = Instant::now() + FAREWELL;
            while hub.owes() && Instant::now() < deadline {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let thread =
            thread::Builder::new().name("endpoints".into()).spawn(move || runtime.block_on(serve))?;
        Ok(Self { orchestrator, running: Some((stop, thread)) })
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        self.orchestrator.calm();
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn open(transport: Transport, port: Arc<Port>) -> io::Result<()> {
    match transport {
        Transport::Rest(listener) => accept(listener, move |stream| rest::serve(stream, Arc::clone(&port))),
        Transport::Protobuf(listener) => {
            accept(listener, move |stream| protobuf::serve(stream, Arc::clone(&port)))
        }
        Transport::Syslog(socket) => {
            socket.set_nonblocking(true)?;
            tokio::spawn(syslog::serve(socket.try_into()?, port));
            Ok(())
        }
    }
}

fn accept<Conversation: Future<Output = TcpStream> + Send + 'static>(
    listener: TcpListener,
    serve: impl Fn(TcpStream) -> Conversation + Send + 'static,
) -> io::Result<()> {
    // Connections inherit these.
    setsockopt(&listener, sockopt::TcpNoDelay, &true)?;
    setsockopt(&listener, sockopt::KeepAlive, &true)?;
    setsockopt(&listener, sockopt::TcpKeepIdle, &(SILENCE / 2))?;
    setsockopt(&listener, sockopt::TcpKeepInterval, &(SILENCE / 6))?;
    setsockopt(&listener, sockopt::TcpUserTimeout, &(SILENCE * 1000))?;
    listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let seats = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    tokio::spawn(async move {
        loop {
            match (listener.accept().await, Arc::clone(&seats).try_acquire_owned()) {
                (Ok((stream, _)), Ok(seat)) => {
                    let conversation = serve(stream);
                    tokio::spawn(async move {
                        let _ = timeout(FAREWELL, hang_up(conversation.await)).await;
                        drop(seat);
                    });
                }
                (Ok((_, peer)), Err(_)) => {
                    log::warn!("turned {peer} away: {MOST_CONNECTIONS} connections are the limit");
                }
                (Err(error), _) => {
                    log::warn!("cannot take a client: {error}");
                    sleep(RETRY).await;
                }
            }
        }
    });
    Ok(())
}

/// Closing with unread bytes would reset the connection, and the client might never see its error.
async fn hang_up(mut stream: TcpStream) -> io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}
