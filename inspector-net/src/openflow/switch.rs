//! The conversation with one bridge, from its hello to the removal of nmz's flows.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::channel::Channel;
use super::door::Peer;
use super::frame::Frame;
use super::incoming::{Flow, Message};
use super::outgoing::{self, DIVERSION, FALLBACK};
use super::protocol::kind;
use super::trouble::Trouble;

/// A third of the flows' lifetime.
const RENEWAL: Duration = Duration::from_secs(1);
/// For a sign of life during inspection, and for the end of any other stage.
const PATIENCE: Duration = Duration::from_secs(5);
/// A question can be stuck behind all the frames that were held.
const PATIENCE_WHILE_BUSY: Duration = Duration::from_secs(60);
/// The datapath's cache follows a change of flows a little after the bridge has confirmed it.
const SETTLING: Duration = Duration::from_millis(200);

/// The transaction ids of the requests whose answers are awaited.
const INSTALLED: u32 = 1;
const ALL_FLOWS: u32 = 2;
const FIRST_COUNT: u32 = 3;
const LAST_COUNT: u32 = 4;
const WITHDRAWN: u32 = 5;
const CLOSED: u32 = 6;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Greeting,
    Introducing,
    Installing,
    Settling,
    Counting,
    Inspecting,
    Withdrawing,
    /// The diversion is gone, and its last frames may still come.
    Draining,
    Closing,
    Closed,
}

pub struct Switch {
    pub channel: Channel,
    /// Tells this connection's frames from those of the bridge's other controllers.
    pub id: u16,
    pub datapath: Option<u64>,
    peer: String,
    /// A bridge loses its default flow when it is given a controller.
    is_client: bool,
    stage: Stage,
    /// When the stage began.
    since: Instant,
    heard: Instant,
    renewed: Instant,
    /// Whether the list of flows that is coming in has had the user's flow of priority 0.
    has_default: bool,
    falls_back: bool,
    /// The frames that have come, and those that the flows had counted when inspection began.
    accounted_for: u64,
    /// The flows' count at the end. It lags, so it is never too high.
    diverted: u64,
}

impl Switch {
    pub fn greet(Peer { socket, name, is_client }: Peer, id: u16) -> Self {
        let (mut channel, now) = (Channel::new(socket), Instant::now());
        channel.send(&outgoing::hello());
        Self {
            channel,
            id,
            datapath: None,
            peer: name,
            is_client,
            stage: Stage::Greeting,
            since: now,
            heard: now,
            renewed: now,
            has_default: false,
            falls_back: false,
            accounted_for: 0,
            diverted: 0,
        }
    }

    pub fn name(&self) -> String {
        match self.datapath {
            Some(datapath) => format!("bridge {datapath:016x}"),
            None => format!("the peer at {}", self.peer),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }

    fn is_inspected(&self) -> bool {
        self.stage == Stage::Inspecting
    }

    /// Deals with what has arrived, and returns the frames among it. An error ends the conversation.
    pub fn receive(&mut self, trouble: &mut Trouble) -> Result<Vec<Frame>> {
        let mut frames = Vec::new();
        for message in self.channel.receive()? {
            self.heard = Instant::now();
            match message {
                Message::Frame(frame) if self.stage >= Stage::Installing => {
                    self.accounted_for = self.accounted_for.saturating_add(1);
                    frames.push(frame);
                }
                message => self.react(message, trouble)?,
            }
        }
        Ok(frames)
    }

    fn react(&mut self, message: Message, trouble: &mut Trouble) -> Result<()> {
        match (self.stage, message) {
            (Stage::Greeting, Message::Hello { speaks_ours: true }) => {
                self.channel.send(&outgoing::bare(kind::FEATURES_REQUEST, 0));
                self.enter(Stage::Introducing);
            }
            (Stage::Greeting, Message::Hello { .. }) => {
                self.channel.send(&outgoing::incompatible());
                bail!("does not speak OpenFlow 1.3: add OpenFlow13 to its bridge's `protocols`");
            }
            (Stage::Greeting, _) => bail!("did not begin with a hello"),
            (_, Message::Echo { xid, data }) => self.channel.send(&outgoing::echo_reply(xid, &data)),
            (Stage::Introducing | Stage::Installing, Message::Error(refusal)) => {
                let name = self.name();
                trouble
                    .complain(format!("{name} {refusal}: nmz-net needs Open vSwitch, and room in table 0"));
                // A flow that it did take would swallow frames.
                self.take_leave();
            }
            (_, Message::Error(refusal)) => {
                trouble.undelivered += u64::from(refusal.request == Some(kind::PACKET_OUT));
                trouble.complain(format!("{} {refusal}", self.name()));
            }
            (Stage::Introducing, Message::Features { datapath }) => {
                self.datapath = Some(datapath);
                self.channel.send(&outgoing::bare(kind::GET_CONFIG_REQUEST, 0));
            }
            (Stage::Introducing, Message::Config { flags }) if self.datapath.is_some() => {
                self.channel.send(&outgoing::subscribe(self.id, flags));
                self.renew();
                self.confirm(INSTALLED, Stage::Installing);
            }
            (Stage::Installing, Message::Barrier { xid: INSTALLED }) => self.enter(Stage::Settling),
            (stage, Message::Flows { xid: ALL_FLOWS, flows, is_last }) if stage <= Stage::Inspecting => {
                self.has_default |= flows.iter().any(|flow| flow.priority == 0 && flow.cookie != FALLBACK);
                if is_last {
                    self.review_fallback();
                }
            }
            (Stage::Counting, Message::Flows { xid: FIRST_COUNT, flows, .. }) => {
                self.accounted_for = self.accounted_for.saturating_add(frames_of(&flows));
                self.enter(Stage::Inspecting);
                trouble.has_inspected = true;
                log::info!("inspecting {}", self.name());
            }
            (Stage::Withdrawing, Message::Flows { xid: LAST_COUNT, flows, .. }) => {
                self.diverted = frames_of(&flows);
            }
            (Stage::Withdrawing, Message::Barrier { xid: WITHDRAWN }) => self.enter(Stage::Draining),
            (Stage::Closing, Message::Barrier { xid: CLOSED }) => {
                let unsent = self.diverted.saturating_sub(self.accounted_for);
                trouble.unsent = trouble.unsent.saturating_add(unsent);
                self.close();
            }
            _ => {}
        }
        Ok(())
    }

    /// Does what is due by now, and sends what waits.
    pub fn tick(&mut self) -> Result<()> {
        let waited = if self.is_inspected() { self.heard } else { self.since }.elapsed();
        let is_busy = self.channel.was_busy.elapsed() < PATIENCE && waited < PATIENCE_WHILE_BUSY;
        ensure!(waited < PATIENCE || is_busy, "stopped answering");
        match self.stage {
            Stage::Settling if waited >= SETTLING => {
                self.channel.send(&outgoing::list_flows(FIRST_COUNT, Some(DIVERSION)));
                self.enter(Stage::Counting);
            }
            Stage::Inspecting if self.renewed.elapsed() >= RENEWAL => self.renew(),
            Stage::Draining if self.heard.elapsed() >= SETTLING => {
                self.channel.send(&outgoing::remove_flows(FALLBACK));
                self.confirm(CLOSED, Stage::Closing);
            }
            _ => {}
        }
        self.channel.flush().map(drop).context("hung up")
    }

    pub fn take_leave(&mut self) {
        if self.stage < Stage::Installing {
            return self.enter(Stage::Closed);
        }
        if self.is_inspected() {
            self.channel.send(&outgoing::list_flows(LAST_COUNT, Some(DIVERSION)));
        }
        self.channel.send(&outgoing::remove_flows(DIVERSION));
        self.confirm(WITHDRAWN, Stage::Withdrawing);
    }

    /// Also brings the flows back after `ovs-ofctl del-flows`. Either answer is a sign of life.
    fn renew(&mut self) {
        self.channel.send(&outgoing::divert(self.id));
        self.channel.send(&match self.is_client {
            true => outgoing::list_flows(ALL_FLOWS, None),
            false => outgoing::bare(kind::ECHO_REQUEST, 0),
        });
        self.renewed = Instant::now();
    }

    fn review_fallback(&mut self) {
        let is_needed = !std::mem::take(&mut self.has_default);
        if is_needed {
            self.channel.send(&outgoing::fall_back());
        } else if self.falls_back {
            self.channel.send(&outgoing::remove_flows(FALLBACK));
        }
        self.falls_back = is_needed;
    }

    fn close(&mut self) {
        if self.falls_back {
            log::warn!(
                "{} has no default flow of its own: `ovs-vsctl del-controller BRIDGE` brings that back",
                self.name()
            );
        }
        self.enter(Stage::Closed);
    }

    /// Has the bridge say when it has done all that was sent, and waits for that in `stage`.
    fn confirm(&mut self, xid: u32, stage: Stage) {
        self.channel.send(&outgoing::bare(kind::BARRIER_REQUEST, xid));
        self.enter(stage);
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.since) = (stage, Instant::now());
    }
}

fn frames_of(flows: &[Flow]) -> u64 {
    flows.iter().map(|flow| flow.frames).fold(0, u64::saturating_add)
}
