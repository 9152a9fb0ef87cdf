//! The thread that carries parcels to the server, so that no run waits for that.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::documents::Documents;
use super::link::leave_signals_alone;
use super::outbox;

/// What has gathered goes together, so a busy campaign waits for the server's disk less often.
const BATCH: usize = 64;
pub const RETRY: Duration = Duration::from_millis(500);

/// A parcel, or none to learn when all before have arrived, and who wants to know.
type Errand = (Option<PathBuf>, Sender<()>);

/// Its thread ends once it is dropped.
pub struct Courier {
    errands: Sender<Errand>,
    is_stuck: Arc<AtomicBool>,
}

impl Courier {
    pub fn start(documents: Arc<Documents>, outbox: PathBuf) -> Self {
        let ((errands, queued), is_stuck) =
            (crossbeam_channel::unbounded::<Errand>(), Arc::<AtomicBool>::default());
        let shared = Arc::clone(&is_stuck);
        thread::spawn(move || {
            leave_signals_alone();
            while let Ok(first) = queued.recv() {
                let batch = Vec::from_iter([first].into_iter().chain(queued.try_iter().take(BATCH - 1)));
                let parcels = Vec::from_iter(batch.iter().filter_map(|(parcel, _)| parcel.as_deref()));
                loop {
                    match outbox::deliver(&documents, &parcels) {
                        Ok(()) => break,
                        Err(_) if Arc::strong_count(&shared) == 1 => return,
                        // Another process may have taken the files from under it.
                        Err(error)
                            if error.is::<std::io::Error>()
                                && parcels.iter().any(|parcel| !outbox::is_whole(parcel)) => {}
                        Err(error) if !shared.swap(true, Relaxed) => {
                            log::warn!("runs wait in {} for the store: {error:#}", outbox.display());
                        }
                        Err(_) => {}
                    }
                    thread::sleep(RETRY);
                }
                if shared.swap(false, Relaxed) {
                    log::info!("the store is back");
                }
                for (_, arrived) in &batch {
                    let _ = arrived.send(());
                }
            }
        });
        Self { errands, is_stuck }
    }

    /// Returns where word of its arrival will come.
    pub fn send(&self, parcel: Option<PathBuf>) -> Receiver<()> {
        let (arrived, word) = crossbeam_channel::bounded(1);
        self.errands.send((parcel, arrived)).expect("the thread outlives this");
        word
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }
}
