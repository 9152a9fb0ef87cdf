//! What has happened to nodes and links: as lines of a log, and as bands of the trail.

use std::fmt::{Display, Write};

use orchestrator_core::Band;

use super::Supervisor;

/// A rule that strikes at every event could fill any log.
const LONGEST_TIMELINE: usize = 1 << 20;
const MOST_BANDS: usize = 10_000;

impl Supervisor<'_> {
    /// Adds a line to the timeline, whose times count from the start of the workload.
    pub(super) fn note(&mut self, what: impl Display) {
        let time = self.workload_started.map(|started| format!("{:.3} s", started.elapsed().as_secs_f64()));
        if self.timeline.len() < LONGEST_TIMELINE {
            let _ = writeln!(self.timeline, "{:>9}  {what}", time.as_deref().unwrap_or("start-up"));
        }
    }

    pub(super) fn open_band(&mut self, places: &[usize], text: String) -> Option<usize> {
        let nodes = places.iter().map(|place| self.stage.places[*place].name.clone()).collect();
        let index = Some(self.bands.len()).filter(|index| *index < MOST_BANDS)?;
        self.bands.push(Band { from: self.core.now(), to: None, nodes, text });
        Some(index)
    }

    pub(super) fn close_band(&mut self, band: Option<usize>) {
        if let Some(index) = band {
            self.bands[index].to = Some(self.core.now());
        }
    }
}
