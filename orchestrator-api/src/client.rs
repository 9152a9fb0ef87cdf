//! An orchestrator behind REST. If it dies or freezes, events flow undisturbed.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use orchestrator_core::{Answer, Event, Inquiries, Orchestrator, Report, Ticket};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request, Response};

use crate::rest::{ROOT, SEED_HEADER};
use crate::signal::{check_name, native, new_uuid};
use crate::{PATIENCE, Token};

/// A waiting GET cannot tell a frozen server from a long hold, so an idle client asks this often.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Client {
    link: Arc<Link>,
    /// Closing it ends the posting thread.
    outbox: Sender<(Ticket, Value)>,
    seed: u64,
}

struct Link {
    agent: Agent,
    origin: String,
    token: Option<Token>,
    entity: String,
    /// Keeps its actions from other inspectors of the same name.
    id: String,
    inquiries: Inquiries,
}

impl Client {
    /// Its connections are made in the calling thread's network namespace.
    pub fn connect(url: &str, entity: &str, token: Option<Token>) -> Result<Self> {
        ensure!(!url.contains('@'), "an orchestrator's URL takes no password; set NMZ_TOKEN");
        let origin =
            url.trim_end_matches('/').strip_suffix(ROOT).filter(|origin| origin.starts_with("http://"));
        let origin = origin.with_context(|| format!("`{url}` is not of the form http://HOST:PORT{ROOT}"))?;
        check_name("entity", entity)?;
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0);
        let config = config.timeout_connect(Some(PATIENCE)).max_idle_age(PATIENCE / 2);
        let agent = config.timeout_per_read(Some(PATIENCE)).timeout_per_write(Some(PATIENCE)).build().into();
        let (origin, entity, inquiries) = (origin.to_owned(), entity.to_owned(), Inquiries::default());
        let link = Arc::new(Link { agent, origin, token, entity, id: new_uuid(), inquiries });

        let banner = link.greet().with_context(|| {
            format!("cannot use the orchestrator at {url} (`nmz serve --rest ADDR` starts one)")
        })?;
        let seed = banner.headers().get(SEED_HEADER).and_then(|seed| seed.to_str().ok()?.parse().ok());
        let seed = seed.with_context(|| format!("{url} does not answer as nmz does"))?;

        let (outbox, queued) = crossbeam_channel::unbounded();
        link.spawn(move |link| link.post(&queued));
        link.spawn(Link::poll);
        Ok(Self { link, outbox, seed })
    }
}

impl Link {
    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) {
        let link = Arc::clone(self);
        thread::spawn(move || {
            if let Err(error) = work(&link) {
                let cause = match error.downcast_ref() {
                    Some(ureq::Error::Timeout(_)) => "stopped answering".to_owned(),
                    Some(ureq::Error::Io(_)) => "is gone".to_owned(),
                    _ => format!("failed ({error:#})"),
                };
                link.inquiries.give_up(&link.origin, &cause);
            }
        });
    }

    /// One at a time, so that events arrive in their order.
    fn post(&self, queued: &Receiver<(Ticket, Value)>) -> Result<()> {
        while !self.inquiries.is_calm() {
            match queued.recv_timeout(HEARTBEAT) {
                Ok((ticket, mut event)) => {
                    let uuid = format!("{}-{ticket}", self.id);
                    let path = self.path("events", &format!("/{uuid}"));
                    (event["uuid"], event["entity"]) = (uuid.into(), self.entity.as_str().into());
                    self.request(Method::POST, &path, &event.to_string())?
                }
                Err(RecvTimeoutError::Timeout) => self.greet()?,
                Err(RecvTimeoutError::Disconnected) => break,
            };
        }
        Ok(())
    }

    fn poll(&self) -> Result<()> {
        while !self.inquiries.is_calm() {
            let response = match self.request(Method::GET, &self.path("actions", ""), "") {
                Err(error) if matches!(error.downcast_ref(), Some(ureq::Error::Timeout(_))) => continue,
                response => response?,
            };
            let action: Value = serde_json::from_str(response.body())?;
            let ticket = action["event_uuid"].as_str().and_then(|uuid| uuid.rsplit('-').next()?.parse().ok());
            let (ticket, uuid) = ticket.zip(action["uuid"].as_str()).context("an action lacks a uuid")?;
            let native::Reply { outcome, held } = serde::Deserialize::deserialize(&action[native::KEY])?;
            // First, since the answer may be the last thing that this process waits for.
            self.request(Method::DELETE, &self.path("actions", &format!("/{uuid}")), "")?;
            self.inquiries.answer(ticket, outcome, held);
        }
        Ok(())
    }

    fn greet(&self) -> Result<Response<String>> {
        self.request(Method::GET, "/", "")
    }

    fn path(&self, collection: &str, rest: &str) -> String {
        let entity = utf8_percent_encode(&self.entity, NON_ALPHANUMERIC);
        format!("{ROOT}/{collection}/{entity}{rest}?client={}", self.id)
    }

    fn request(&self, method: Method, path: &str, body: &str) -> Result<Response<String>> {
        let mut request = Request::builder().method(method).uri([&self.origin, path].concat());
        if let Some(token) = &self.token {
            request = request.header("authorization", token.header());
        }
        let response = match body {
            "" => self.agent.run(request.body(())?),
            _ => self.agent.run(request.header("content-type", "application/json").body(body)?),
        };
        let (head, mut body) = response?.into_parts();
        let body = body.read_to_string()?;
        ensure!(head.status.is_success(), "{}: {}", head.status, body.lines().next().unwrap_or_default());
        Ok(Response::from_parts(head, body))
    }
}

impl Orchestrator for Client {
    fn submit(&self, event: &Event<'_>) -> Answer<'_> {
        let json = native::pack(event);
        // If the posting thread has ended, it has released or will release this event with the rest.
        self.link.inquiries.ask(event, |ticket| drop(self.outbox.send((ticket, json))))
    }

    fn calm(&self) {
        self.link.inquiries.calm();
    }

    fn seed(&self) -> u64 {
        self.seed
    }

    fn report(&self) -> Report {
        self.link.inquiries.report()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.calm();
    }
}
