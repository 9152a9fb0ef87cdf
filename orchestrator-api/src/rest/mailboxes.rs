//! Each client's actions wait apart, so one that stops polling stalls no other.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use hyper::body::Bytes;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;

use super::Refusal;
use crate::MOST_OWED;
use crate::hub::Debt;

/// Of those that are in use at once.
const MOST_MAILBOXES: usize = 10_000;
/// Clients that have gone leave actions behind. After this long those make room for others.
const ABANDONED: Duration = Duration::from_secs(60);

/// Inspectors of one name stay apart if they are on different nodes, or say which `client` they are.
#[derive(PartialEq, Eq, Hash)]
pub struct Owner {
    pub node: Option<String>,
    pub entity: String,
    pub client: Option<String>,
}

#[derive(Default)]
pub struct Mailboxes(Mutex<HashMap<Owner, Mailbox>>);

/// The table, each undecided event and each request hold a clone.
#[derive(Clone, Default)]
pub struct Mailbox(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    actions: VecDeque<Letter>,
    poller: Option<oneshot::Sender<Bytes>>,
}

struct Letter {
    uuid: Value,
    body: Bytes,
    sent: Instant,
    _debt: Debt,
}

/// Room for one action.
pub struct Place(Mailbox);

impl Mailboxes {
    pub(super) fn open(&self, owner: Owner) -> Result<Mailbox, Refusal> {
        let mut all = self.0.lock();
        if all.len() == MOST_MAILBOXES && !all.contains_key(&owner) {
            all.retain(|_, mailbox| mailbox.is_in_use());
            if all.len() == MOST_MAILBOXES {
                let cause = format!("{MOST_MAILBOXES} entities at once are the limit");
                return Err(Refusal(StatusCode::SERVICE_UNAVAILABLE, cause));
            }
        }
        Ok(all.entry(owner).or_default().clone())
    }
}

impl Mailbox {
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
            || self.0.lock().actions.back().is_some_and(|last| last.sent.elapsed() < ABANDONED)
    }

    fn load(&self) -> usize {
        Arc::strong_count(&self.0) - 1 + self.0.lock().actions.len()
    }

    pub(super) fn reserve(self) -> Result<Place, Refusal> {
        if self.load() > MOST_OWED {
            let cause = format!("this entity has {MOST_OWED} actions outstanding; get and delete them");
            return Err(Refusal(StatusCode::TOO_MANY_REQUESTS, cause));
        }
        Ok(Place(self))
    }

    /// Waits for one if there is none. `None` if a later call took this one's place.
    pub async fn oldest(self) -> Option<Bytes> {
        let (poller, arrival) = oneshot::channel();
        {
            let mut contents = self.0.lock();
            if let Some(letter) = contents.actions.front() {
                return Some(letter.body.clone());
            }
            contents.poller = Some(poller);
        }
        arrival.await.ok()
    }

    pub fn remove(&self, uuid: &str) {
        let actions = &mut self.0.lock().actions;
        if let Some(index) = actions.iter().position(|letter| letter.uuid == uuid) {
            actions.remove(index);
        }
    }
}

impl Place {
    pub fn fill(self, action: &Value, debt: Debt) {
        let body = Bytes::from(format!("{action}\n"));
        let mut contents = self.0.0.lock();
        if let Some(poller) = contents.poller.take() {
            let _ = poller.send(body.clone());
        }
        contents.actions.push_back(Letter {
            uuid: action["uuid"].clone(),
            body,
            sent: Instant::now(),
            _debt: debt,
        });
    }
}
