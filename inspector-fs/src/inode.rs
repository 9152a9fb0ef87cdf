//! One backing file, and the ways to reach it: a descriptor while there is one, and else its names.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use fuser::{FileHandle, FileType, INodeNo};
use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::Mode;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::descriptors::{self, Descriptor, Use};
use crate::sys::{self, Stat, path_of};

/// Of a file with more links than this, the latest are remembered.
const MOST_NAMES: usize = 16;

/// Tells apart even two files that had the same inode number.
pub type Id = u64;

/// A name in a folder.
#[derive(Clone)]
pub struct Slot {
    pub folder: Arc<Inode>,
    pub name: OsString,
}

impl Slot {
    pub fn path(&self) -> String {
        let mut path = self.folder.path_bytes();
        if !path.is_empty() {
            path.push(b'/');
        }
        path.extend(self.name.as_bytes());
        text_of(path)
    }
}

impl PartialEq for Slot {
    fn eq(&self, other: &Self) -> bool {
        self.folder.id == other.folder.id && self.name == other.name
    }
}

#[derive(Clone, Copy)]
pub struct Identity {
    pub device: u64,
    pub number: u64,
    /// Tells a file from a later one with its number. `None` where the time of birth can change.
    pub birth: Option<u64>,
}

impl Identity {
    pub fn fits(&self, stat: &Stat) -> bool {
        (self.device, self.number) == (stat.device(), stat.stx_ino)
            && self.birth.is_none_or(|birth| birth == stat.birth())
    }
}

pub struct Inode {
    pub id: Id,
    /// As the kernel knows it.
    pub number: INodeNo,
    pub kind: FileType,
    pub identity: Identity,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The latest comes last.
    names: Vec<Slot>,
    /// No name leads here, so the descriptor is for good. A last name stays, to describe the file.
    nameless: bool,
    descriptor: Option<Arc<Descriptor>>,
    /// It stands in [`descriptors`]' line.
    in_line: bool,
    /// Each with the error that its next sync owes it.
    handles: FxHashMap<FileHandle, Option<Errno>>,
    writers: u32,
    /// The root's path in events.
    prefix: OsString,
}

impl Inode {
    pub fn new(id: Id, number: INodeNo, kind: FileType, identity: Identity) -> Arc<Self> {
        Arc::new(Self { id, number, kind, identity, state: Mutex::default() })
    }

    pub fn make_root(&self, descriptor: Arc<Descriptor>, prefix: &str) {
        *self.state.lock() =
            State { nameless: true, descriptor: Some(descriptor), prefix: prefix.into(), ..State::default() };
    }

    pub fn pin(self: &Arc<Self>) -> Result<Arc<Descriptor>> {
        self.descriptor(Use::Name)
    }

    pub fn stat(self: &Arc<Self>) -> Result<Stat> {
        sys::stat(self.pin()?, OsStr::new(""))
    }

    pub fn descriptor(self: &Arc<Self>, purpose: Use) -> Result<Arc<Descriptor>> {
        let present = self.state.lock().descriptor.clone();
        let opened = match present {
            Some(present) if present.good_for >= purpose => return Ok(present),
            Some(present) => {
                Descriptor::open(AT_FDCWD, path_of(&present).as_ref(), purpose, OFlag::empty(), Mode::empty())
            }
            None => self.open_by_name(purpose),
        }?;
        self.keep(Arc::clone(&opened));
        Ok(opened)
    }

    /// ESTALE, if the file has gone behind the mount, has the kernel look its name up again.
    fn open_by_name(&self, purpose: Use) -> Result<Arc<Descriptor>> {
        let names = self.state.lock().names.clone();
        for Slot { folder, name } in names.iter().rev() {
            // The name may by now be a link, a FIFO or a terminal.
            let wary = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
            match folder.pin().and_then(|folder| Descriptor::open(folder, name, purpose, wary, Mode::empty()))
            {
                Ok(file) if self.identity.fits(&sys::stat(&file, OsStr::new(""))?) => return Ok(file),
                Ok(_) | Err(Errno::ENOENT | Errno::ESTALE | Errno::ELOOP | Errno::EISDIR) => {}
                Err(errno) => return Err(errno),
            }
        }
        Err(Errno::ESTALE)
    }

    pub fn keep(self: &Arc<Self>, descriptor: Arc<Descriptor>) {
        let was_in_line = {
            let mut state = self.state.lock();
            state.descriptor = Some(descriptor);
            std::mem::replace(&mut state.in_line, true)
        };
        descriptors::make_room((!was_in_line).then_some(self));
    }

    pub fn give_up_descriptor(&self) {
        let mut state = self.state.lock();
        state.in_line = false;
        if !state.nameless {
            state.descriptor = None;
        }
    }

    pub fn is_open(&self) -> bool {
        !self.state.lock().handles.is_empty()
    }

    pub fn has_writers(&self) -> bool {
        self.state.lock().writers > 0
    }

    pub fn opened(&self, handle: FileHandle, purpose: Use) {
        let mut state = self.state.lock();
        state.handles.insert(handle, None);
        state.writers += u32::from(purpose == Use::Write);
    }

    pub fn closed(&self, handle: FileHandle, purpose: Use) {
        let mut state = self.state.lock();
        state.handles.remove(&handle);
        state.writers = state.writers.saturating_sub(u32::from(purpose == Use::Write));
        drop(state);
        self.rest();
    }

    /// As on Linux, a failed write-back is reported once to each handle that was open at the time.
    pub fn owe_error(&self, errno: Errno) {
        self.state.lock().handles.values_mut().for_each(|owed| *owed = Some(errno));
    }

    pub fn take_error(&self, handle: FileHandle) -> Result<()> {
        self.state.lock().handles.get_mut(&handle).and_then(Option::take).map_or(Ok(()), Err)
    }

    /// Closes a file that nobody has open: while it is open for writing, it cannot be executed.
    pub fn rest(&self) {
        let mut state = self.state.lock();
        if state.handles.is_empty() && !state.nameless {
            state.descriptor.take_if(|descriptor| descriptor.good_for == Use::Write);
        }
    }

    pub fn is_nameless(&self) -> bool {
        self.state.lock().nameless
    }

    pub fn is_gone(self: &Arc<Self>) -> bool {
        self.is_nameless() && self.stat().is_ok_and(|stat| stat.stx_nlink == 0)
    }

    pub fn add_name(&self, slot: &Slot) {
        let is_folder = self.kind == FileType::Directory;
        // Renames behind the mount can make a folder seem to lie inside itself.
        if is_folder && slot.folder.lies_in(self.id) {
            return;
        }
        let mut state = self.state.lock();
        if std::mem::take(&mut state.nameless) || is_folder {
            state.names.clear();
        }
        state.names.retain(|known| known != slot);
        if state.names.len() == MOST_NAMES {
            state.names.remove(0);
        }
        state.names.push(slot.clone());
    }

    /// `pin` must have been taken while the name was still there.
    pub fn remove_name(&self, slot: &Slot, pin: Arc<Descriptor>, was_last_link: bool) {
        self.drop_name(slot);
        let mut state = self.state.lock();
        if was_last_link || state.names.is_empty() {
            (state.names, state.nameless) = (vec![slot.clone()], true);
            state.descriptor.get_or_insert(pin);
        }
    }

    pub fn drop_name(&self, slot: &Slot) {
        self.state.lock().names.retain(|known| known != slot);
    }

    fn lies_in(self: &Arc<Self>, folder: Id) -> bool {
        let parent = |inode: &Arc<Self>| Some(Arc::clone(&inode.state.lock().names.last()?.folder));
        std::iter::successors(Some(Arc::clone(self)), parent).any(|ancestor| ancestor.id == folder)
    }

    /// As events show it.
    pub fn path(&self) -> String {
        text_of(self.path_bytes())
    }

    fn path_bytes(&self) -> Vec<u8> {
        let state = self.state.lock();
        let (mut path, name) = match state.names.last() {
            Some(slot) => (slot.folder.path_bytes(), &slot.name),
            None => (Vec::with_capacity(64), &state.prefix),
        };
        if !path.is_empty() {
            path.push(b'/');
        }
        path.extend(name.as_bytes());
        path
    }
}

fn text_of(path: Vec<u8>) -> String {
    if path.is_empty() { ".".to_owned() } else { String::from_utf8_lossy(&path).into_owned() }
}
