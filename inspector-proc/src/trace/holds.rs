//! Asks the orchestrator about a thread, and holds, ranks or demotes it as it answers.

use nix::errno::Errno;
use orchestrator_core::{Answer, Detail, Event, Op, Outcome, Ranking};

use super::family::Life;
use super::ptrace::{self, Resume};
use super::ranks::Ranks;
use super::retries::Stage;
use super::{Inspector, waits};
use crate::attributes::{Attributes, may_reschedule};
use crate::setting::Setting;

/// What a thread that is held in an unlocked read-modify-write instruction has read. On several cores
/// another thread's write can fall inside such an instruction, and is lost. So is one that falls in the hold.
pub struct Update {
    pub address: u64,
    pub bytes: Vec<u8>,
}

impl Inspector {
    /// Returns whether the thread is now held.
    pub(super) fn report(&mut self, id: i32, op: Op, target: &str) -> bool {
        self.report_for(vec![id], op, target)
    }

    /// The event is the first thread's, and its outcome is for them all.
    pub(super) fn report_for(&mut self, threads: Vec<i32>, op: Op, target: &str) -> bool {
        let thread = &self.family.threads[&threads[0]];
        let (node, detail) =
            (&self.family.processes[&thread.process].node, Detail::Thread { name: &thread.name });
        let orchestrator = self.orchestrator.clone();
        match orchestrator.submit(&Event { node, op, target, detail }) {
            Answer::Now(outcome) => {
                threads.iter().for_each(|id| self.obey(*id, &outcome));
                false
            }
            Answer::Later(slot) => {
                let (tracer, held) = (self.tracer.clone(), threads.clone());
                slot.fill(move |outcome| tracer.send(move |inspector| inspector.release(&held, &outcome)));
                threads.iter().for_each(|id| self.family.thread(*id).holds += 1);
                true
            }
        }
    }

    fn release(&mut self, threads: &[i32], outcome: &Outcome) {
        for &id in threads {
            let Some(thread) = self.family.threads.get_mut(&id) else { continue };
            thread.holds = thread.holds.saturating_sub(1);
            let parked = thread.parked.take();
            self.obey(id, outcome);
            parked.into_iter().for_each(|how| self.resume(id, how));
        }
    }

    /// Ends a stop, unless the thread is held.
    pub(super) fn resume(&mut self, id: i32, how: Resume) {
        let is_leaving = self.family.process_of(id).is_leaving;
        let thread = self.family.thread(id);
        if thread.holds > 0 && !is_leaving && how != Resume::Listen {
            thread.parked = Some(how);
            return self.looks.expect_idleness(id);
        }
        let (is_stale, retry) =
            (std::mem::take(&mut thread.is_stale), thread.retry.as_ref().map(|retry| retry.stage));
        if let (Some(update), Some(space)) = (thread.update.take(), &self.family.process_of(id).space) {
            let mut now = update.bytes.clone();
            if space.read_into(update.address, &mut now).is_some() && now != update.bytes {
                space.write(update.address, &update.bytes);
            }
        }
        // A retry has changed its registers, and a trap that is on its way would kill it.
        if is_leaving && retry.is_none() && !waits::is_due(id, libc::SIGTRAP) {
            self.arm(id);
            ptrace::detach(id, how);
            return self.forget(id);
        }
        if is_leaving && how != Resume::Listen && retry.is_some_and(|stage| stage != Stage::Ended) {
            ptrace::interrupt(id);
        } else if is_stale && !is_leaving {
            self.arm(id);
        }
        match (how, retry) {
            (Resume::Run(signal), Some(Stage::Prepared | Stage::Entered)) => {
                ptrace::resume(id, Resume::Follow(signal))
            }
            _ => ptrace::resume(id, how),
        }
    }

    fn obey(&mut self, id: i32, outcome: &Outcome) {
        match *outcome {
            Outcome::Rank(ranking) => {
                let process = self.family.process_of(id);
                process.ranking = Some(ranking);
                if process.has_spawned {
                    self.rank(id, ranking);
                }
            }
            Outcome::Demote
                if !self.ranks.as_ref().is_some_and(|ranks| ranks.demote(id)) && may_reschedule() =>
            {
                let demoted = Setting::get(id).and_then(|current| {
                    self.family.thread(id).own.get_or_insert(current);
                    current.attributes.change(Attributes::idle(), id)
                });
                self.note_refusal(demoted);
            }
            _ => {}
        }
    }

    pub(super) fn rank_child(&mut self, maker: i32, child: i32) {
        let ranking = self.family.process_of(maker).ranking;
        if let Some(ranking) = ranking.filter(|_| self.family.thread(maker).own.is_none()) {
            self.rank(maker, ranking);
        }
        // The maker may have been put back since it made the child.
        let restored = || self.ranks.as_ref().and_then(|_| Setting::get(maker).ok());
        self.family.thread(child).own = self.family.threads[&maker].own.or_else(restored);
        match ranking.filter(|_| self.ranks.as_ref().is_some_and(|ranks| !ranks.is_over())) {
            Some(ranking) => self.rank(child, ranking),
            None => self.unrank(child),
        }
    }

    fn rank(&mut self, id: i32, ranking: Ranking) {
        if self.family.thread(id).life == Life::Ending || self.family.process_of(id).is_leaving {
            return;
        }
        let longest = Ranking::LONGEST + self.course.budget;
        let ranks = self.ranks.take().filter(|ranks| !ranks.is_over());
        let ranked = ranks.map_or_else(|| Ranks::begin(ranking.is_wide, longest), Ok).and_then(|ranks| {
            let (ranks, thread) = (self.ranks.insert(ranks), self.family.thread(id));
            let own = *thread.own.get_or_insert(Setting::get(id)?);
            ranks.rank(id, &thread.name, own, ranking)
        });
        if ranked.is_err() {
            self.family.process_of(id).ranking = None;
        }
        self.note_refusal(ranked);
    }

    /// Takes back what the thread was given, or has inherited of that.
    pub(super) fn unrank(&mut self, id: i32) {
        self.ranks.iter().for_each(|ranks| ranks.restore(id));
        let Some(own) = self.family.thread(id).own.take() else { return };
        let _ = Setting::get(id).and_then(|current| {
            let is_confined = self.ranks.as_ref().is_some_and(|ranks| ranks.cores == current.cores);
            let is_ours =
                is_confined || current.attributes == Attributes::idle().with_nice_of(current.attributes);
            current.replace(if is_ours { own } else { current }, id)
        });
    }

    pub(super) fn calm(&mut self) {
        self.end_study();
        self.ranks.iter().for_each(Ranks::end);
        self.family.processes.values_mut().for_each(|process| process.ranking = None);
        for thread in Vec::from_iter(self.family.threads.keys().copied()) {
            self.unrank(thread);
        }
    }

    fn note_refusal(&mut self, result: nix::Result<()>) {
        match result {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(_) if !may_reschedule() => {}
            Err(Errno::EBUSY) => self.warn("threads get no strict priorities, since that takes a core to spare"),
            Err(errno) => self.warn(format!(
                "strict priorities were refused with {errno:?}: a container or cpuset may forbid real-time scheduling"
            )),
        }
    }
}
