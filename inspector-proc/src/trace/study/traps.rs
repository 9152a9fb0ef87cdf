//! The `int3` instructions on the places of one process.
//!
//! A thread that stops at one gets the instruction's own byte back and goes on. The `int3` returns at the
//! next stop, which costs a third of stepping over it. The code differs from its file only in these
//! bytes, so a stop is ours, even after the study's end, if the file has no `int3` there.

use std::rc::Rc;

use crate::code::{Module, Role, Space};

const INT3: u8 = 0xcc;

#[derive(Clone, Default)]
pub struct Traps {
    modules: Vec<Module>,
    /// The address of the last stop.
    lifted: Option<u64>,
    /// Those that stay away until they are woken, each with the number of its place.
    resting: Vec<(u64, usize)>,
}

impl Traps {
    /// Covers the modules that are new, and forgets those that are gone.
    pub fn cover(&mut self, space: &Space) {
        let modules =
            Vec::from_iter(space.modules.iter().filter(|module| module.image.role == Role::Subject).cloned());
        for module in &modules {
            let is_same = |old: &Module| old.range == module.range && Rc::ptr_eq(&old.image, &module.image);
            if !self.modules.iter().any(is_same) {
                rewrite(space, module, true);
            }
        }
        let is_mapped = |address: &u64| modules.iter().any(|module| module.range.contains(address));
        self.resting.retain(|(address, _)| is_mapped(address));
        (self.lifted, self.modules) = (self.lifted.filter(is_mapped), modules);
    }

    pub fn clear(&self, space: &Space) {
        self.modules.iter().for_each(|module| rewrite(space, module, false));
    }

    /// The module and the byte that belongs at `address`, if an `int3` there is ours.
    pub fn find(&self, address: u64) -> Option<(Module, u8)> {
        let module = self.modules.iter().find(|module| module.range.contains(&address))?;
        let in_file = address.wrapping_sub(module.bias);
        let byte = module.image.bytes(in_file..in_file + 1).first().filter(|byte| **byte != INT3)?;
        Some((module.clone(), *byte))
    }

    pub fn put_back(&mut self, space: &Space) {
        self.lifted.take().inspect(|address| space.write(*address, &[INT3]));
    }

    pub fn lift(&mut self, address: u64) {
        self.lifted = Some(address);
    }

    pub fn rest(&mut self, address: u64, place: usize) {
        self.resting.push((address, place));
    }

    /// Of the `latest` places to have come to rest, wakes those for which `is_wanted` holds.
    pub fn wake(&mut self, space: &Space, latest: usize, mut is_wanted: impl FnMut(usize) -> bool) {
        let first = self.resting.len().saturating_sub(latest);
        let woken = self.resting.extract_if(first.., |(_, place)| is_wanted(*place));
        woken.for_each(|(address, _)| space.write(address, &[INT3]));
    }
}

/// Puts an `int3` on each place of the module, or takes it away. Code that the program has changed stays.
fn rewrite(space: &Space, module: &Module, plants: bool) {
    let places = module.image.places();
    let (Some(&first), Some(&last)) = (places.first(), places.last()) else { return };
    let (start, file) = (first.wrapping_add(module.bias), module.image.bytes(first..last + 1));
    let mut code = vec![0; file.len()];
    if !module.range.contains(&start) || space.read_into(start, &mut code).is_none() {
        return;
    }
    for offset in places.iter().map(|place| (place - first) as usize).filter(|offset| *offset < file.len()) {
        let (from, to) = if plants { (file[offset], INT3) } else { (INT3, file[offset]) };
        if code[offset] == from {
            code[offset] = to;
        }
    }
    space.write(start, &code);
}
