//! The traced threads and processes, and the names that they have in every run.
//!
//! A process is named after its program: `sh`, and the next of that name `sh#2`. Its first thread has the
//! same name. A thread or forked child is named after its maker: `sh.1` is the first that `sh` made, and
//! `sh.1.2` the second that this one made. So no race between makers changes a name.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use orchestrator_core::Ranking;
use rustc_hash::FxHashMap;

use super::holds::Update;
use super::ptrace::{Resume, Status};
use super::retries::Retry;
use crate::code::{Role, Space};
use crate::setting::Setting;

/// Past this, as when each thread starts the next, a name begins again from its process's.
const LONGEST_NAME: usize = 80;
const SYSTEM_FOLDERS: [&str; 4] = ["/bin", "/sbin", "/usr/bin", "/usr/sbin"];

#[derive(Default)]
pub struct Family {
    pub threads: FxHashMap<i32, Thread>,
    pub processes: FxHashMap<i32, Process>,
    /// The nodes of the children that have yet to execute their first program.
    pub adopted: HashMap<i32, String>,
    /// Newborns that stopped before their makers had reported them.
    pub early: HashMap<i32, (Status, Instant)>,
    /// A thread was killed. It may have been forking, and its child's first stop may come after its end.
    pub may_have_orphans: bool,
    /// How often each node has used each name.
    names: HashMap<(Rc<str>, String), u32>,
}

pub struct Process {
    pub node: Rc<str>,
    pub program: Program,
    pub threads: Vec<i32>,
    /// Opened when it is first needed.
    pub space: Option<Space>,
    /// The addresses of the targets that rules name, each with the target's index.
    pub points: Vec<(u64, usize)>,
    /// Takes effect when it first spawns, so that the program has counted its cores by then.
    pub ranking: Option<Ranking>,
    pub has_spawned: bool,
    pub is_leaving: bool,
}

#[derive(Clone)]
pub struct Program {
    pub name: String,
    pub role: Role,
    is_system: bool,
}

#[derive(Default)]
pub struct Thread {
    pub process: i32,
    pub name: String,
    children: u32,
    pub life: Life,
    /// How many events it waits for. It stops for them as soon as it can.
    pub holds: u32,
    /// Set while it is stopped for them.
    pub parked: Option<Resume>,
    pub update: Option<Update>,
    pub retry: Option<Retry>,
    /// Its hardware breakpoints, and whether they have to be looked over at its next stop.
    pub armed: Vec<u64>,
    pub is_stale: bool,
    /// It is starting a program or has called `dlopen`.
    pub is_loading: bool,
    /// Its scheduling before it was ranked or demoted.
    pub own: Option<Setting>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Life {
    Unborn,
    #[default]
    Alive,
    Ending,
}

impl Family {
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.adopted.is_empty() && self.early.is_empty()
    }

    pub fn thread(&mut self, thread: i32) -> &mut Thread {
        self.threads.get_mut(&thread).expect("only known threads are handled")
    }

    pub fn process_of(&mut self, thread: i32) -> &mut Process {
        self.processes.get_mut(&self.threads[&thread].process).expect("a thread's process is known")
    }

    /// The youngest thread of each, since the main one may have ended.
    pub fn one_of_each_process(&self) -> Vec<i32> {
        self.processes.values().filter_map(|process| process.threads.last().copied()).collect()
    }

    /// Notes a process that has just begun its program, and has one thread.
    pub fn found(&mut self, process: i32, node: Rc<str>) {
        let program = Program::of(process);
        let name = self.unique(&node, &program.name);
        self.processes.insert(process, Process::new(node, program));
        self.add(process, Thread { process, name, is_loading: true, is_stale: true, ..Thread::default() });
    }

    pub fn beget(&mut self, maker: i32, child: i32, is_thread: bool) {
        self.thread(maker).children += 1;
        let Thread { process, name, children, .. } = &self.threads[&maker];
        let (mut name, parent) = (format!("{name}.{children}"), &self.processes[process]);
        let (process, node, program) = (*process, parent.node.clone(), parent.program.clone());
        if name.len() > program.name.len() + LONGEST_NAME {
            name = self.unique(&node, &format!("{}.x", program.name));
        }
        let parent = self.process_of(maker);
        parent.has_spawned = true;
        if !is_thread {
            let Process { ranking, is_leaving, ref points, .. } = *parent;
            let copy = Process {
                points: points.clone(),
                ranking,
                is_leaving,
                has_spawned: true,
                ..Process::new(node, program)
            };
            self.processes.insert(child, copy);
        }
        let process = if is_thread { process } else { child };
        self.add(child, Thread { process, name, life: Life::Unborn, is_stale: true, ..Thread::default() });
    }

    fn add(&mut self, id: i32, thread: Thread) {
        self.threads.insert(id, thread);
        self.process_of(id).threads.push(id);
    }

    pub fn remove(&mut self, id: i32) {
        self.process_of(id).threads.retain(|thread| *thread != id);
        if self.process_of(id).threads.is_empty() {
            self.processes.remove(&self.threads[&id].process);
        }
        self.threads.remove(&id);
    }

    fn unique(&mut self, node: &Rc<str>, name: &str) -> String {
        let uses = self.names.entry((node.clone(), name.to_owned())).or_default();
        *uses += 1;
        if *uses == 1 { name.to_owned() } else { format!("{name}#{uses}") }
    }
}

impl Process {
    fn new(node: Rc<str>, program: Program) -> Self {
        let (threads, points) = Default::default();
        Self {
            node,
            program,
            threads,
            space: None,
            points,
            ranking: None,
            has_spawned: false,
            is_leaving: false,
        }
    }

    /// The system's own utilities have no races to find, unless they have threads.
    pub fn is_worth_studying(&self) -> bool {
        self.program.role == Role::Subject && (!self.program.is_system || self.threads.len() > 1)
    }
}

impl Program {
    fn of(process: i32) -> Self {
        let path = std::fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(" (deleted)").to_owned();
        let is_system = SYSTEM_FOLDERS.iter().any(|folder| path.parent() == Some(Path::new(folder)));
        Self { role: Role::of(&name), name, is_system }
    }
}
