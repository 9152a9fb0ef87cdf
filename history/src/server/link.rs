//! The connection to MongoDB, as calls that block for a limited time.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mongodb::bson::Document;
use mongodb::error::{Error, ErrorKind};
use mongodb::options::{Acknowledgment, ClientOptions, WriteConcern};
use mongodb::{Client, Collection, Cursor, Database};
use nix::sys::signal::SigSet;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

/// Unless the URL says otherwise.
const DATABASE: &str = "nmz";
const SERVER_SELECTION: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(2);
const UNAUTHORIZED: i32 = 13;
/// The driver has no limit of its own for a server that takes a request and falls silent.
const LONGEST_CALL: Duration = Duration::from_secs(30);

pub struct Link {
    database: Database,
    /// Is dropped last, since the driver cleans up in it.
    runtime: Runtime,
}

/// For the threads that nmz starts before it waits for signals.
pub fn leave_signals_alone() {
    SigSet::all().thread_block().expect("the set is valid");
}

impl Link {
    /// Sends nothing yet.
    pub fn new(url: &str) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .on_thread_start(leave_signals_alone)
            .enable_all()
            .build()?;
        let database = runtime.block_on(async {
            let mut options = ClientOptions::parse(url).await.map_err(|error| match *error.kind {
                // The driver quotes the part that it cannot make sense of.
                ErrorKind::InvalidArgument { .. }
                    if url.contains('@') || url.to_lowercase().contains("password") =>
                {
                    anyhow!(
                        "its URL is not valid; in a password, write `:` as %3A, `@` as %40 and `%` as %25"
                    )
                }
                _ => plain(error),
            })?;
            options.app_name.get_or_insert("nmz".to_owned());
            options.server_selection_timeout.get_or_insert(SERVER_SELECTION);
            // So the driver notices a frozen server, and ends the calls that wait for it.
            options.connect_timeout.get_or_insert(SERVER_SELECTION);
            options.heartbeat_freq.get_or_insert(HEARTBEAT);
            // A run's local copy is deleted once the server has acknowledged it.
            options.write_concern =
                Some(WriteConcern::builder().w(Acknowledgment::Majority).journal(true).build());
            let client = Client::with_options(options).map_err(plain)?;
            anyhow::Ok(client.default_database().unwrap_or_else(|| client.database(DATABASE)))
        })?;
        Ok(Self { database, runtime })
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.database.collection(&format!("nmz_{name}"))
    }

    pub fn call<T>(&self, call: impl IntoFuture<Output = Result<T, Error>>) -> Result<T> {
        let limited = async { tokio::time::timeout(LONGEST_CALL, call).await };
        self.runtime.block_on(limited).ok().context(Away)?.map_err(plain)
    }

    /// Does nothing where a document with the same unique key is there already.
    pub fn insert<T>(&self, call: impl IntoFuture<Output = Result<T, Error>>) -> Result<()> {
        self.call(async {
            call.await.map(drop).or_else(|error| if is_duplicate(&error) { Ok(()) } else { Err(error) })
        })
    }

    pub fn all<T: DeserializeOwned>(
        &self,
        find: impl IntoFuture<Output = Result<Cursor<Document>, Error>>,
    ) -> Result<Vec<T>> {
        let (mut cursor, mut found) = (self.call(find)?.with_type(), Vec::new());
        while self.call(cursor.advance())? {
            found.push(cursor.deserialize_current().map_err(plain)?);
        }
        Ok(found)
    }
}

/// The cause of an error that waiting may cure.
#[derive(Debug)]
pub struct Away;

impl std::fmt::Display for Away {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the server does not answer")
    }
}

/// Without the driver's dump of its state.
fn plain(error: Error) -> anyhow::Error {
    match *error.kind {
        ErrorKind::ServerSelection { message, .. } => {
            let cause = message.split("Error: Kind: ").nth(1).and_then(|rest| rest.split(", labels").next());
            anyhow!("{}", cause.unwrap_or("no server can be chosen")).context(Away)
        }
        kind @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. }) => {
            anyhow!("{kind}").context(Away)
        }
        ErrorKind::Command(refusal) if refusal.code == UNAUTHORIZED => {
            anyhow!(
                "the server does not let this user do that. It takes the role readWrite, or read to only look"
            )
        }
        kind => anyhow!("{kind}"),
    }
}

fn is_duplicate(error: &Error) -> bool {
    const DUPLICATE_KEY: i32 = 11000;
    match &*error.kind {
        ErrorKind::Write(mongodb::error::WriteFailure::WriteError(error)) => error.code == DUPLICATE_KEY,
        ErrorKind::InsertMany(errors) => {
            errors.write_concern_error.is_none()
                && errors.write_errors.iter().flatten().all(|error| error.code == DUPLICATE_KEY)
        }
        _ => false,
    }
}
