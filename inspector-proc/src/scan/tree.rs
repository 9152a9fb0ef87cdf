//! Walking a process tree through /proc. Threads come and go meanwhile; those that went are left out.

use std::collections::{HashSet, VecDeque};

use procfs::process::{Process, Task};

#[derive(Clone, Copy)]
pub struct Thread {
    pub id: i32,
    pub process: i32,
    /// The thread that it most likely inherited its scheduling from. It comes earlier in the scan.
    pub origin: Option<i32>,
}

/// The threads of `roots` and all their descendants, parents first.
pub fn scan(roots: impl IntoIterator<Item = i32>) -> Vec<Thread> {
    let (mut threads, mut visited) = (Vec::new(), HashSet::new());
    for root in roots {
        let mut pending = VecDeque::from([(root, None)]);
        while let Some((process, parent)) = pending.pop_front() {
            // The inspector may itself be a descendant of what it is attached to.
            if process == std::process::id() as i32 || !visited.insert(process) {
                continue;
            }
            for (id, children) in tasks(process) {
                threads.push(Thread {
                    id,
                    process,
                    origin: if id == process { parent } else { Some(process) },
                });
                pending.extend(children.into_iter().map(|child| (child, Some(id))));
            }
        }
    }
    threads
}

/// The process that a pid or thread id belongs to.
pub fn find(id: i32) -> Option<i32> {
    Process::new(id).and_then(|process| process.status()).map(|status| status.tgid).ok()
}

/// The children of this process's main thread. In process 1 that includes every orphan, so they are
/// the tops of all trees.
pub fn own_children() -> Vec<i32> {
    Process::myself()
        .and_then(|process| process.task_main_thread())
        .map(|main| children(&main))
        .unwrap_or_default()
}

/// The processes in the trees of [`own_children`].
pub fn own_descendants() -> impl Iterator<Item = i32> {
    scan(own_children()).into_iter().filter(|thread| thread.id == thread.process).map(|thread| thread.process)
}

fn children(thread: &Task) -> Vec<i32> {
    thread.children().unwrap_or_default().into_iter().map(|child| child as i32).collect()
}

/// Each thread with its children: the kernel lists a child under the thread that forked it.
fn tasks(process: i32) -> impl Iterator<Item = (i32, Vec<i32>)> {
    let tasks = Process::new(process).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    tasks.map(|task| (task.tid, children(&task)))
}
