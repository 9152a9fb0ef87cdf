//! The instructions at which threads may meet: accesses to memory other than the function's own frame,
//! atomic instructions, system calls, and calls into libraries.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use orchestrator_core::trace::Touch;

use super::callees::Callee;
use super::golang::Table;
use super::{Image, Registers};

/// How much a library call is taken to touch.
const OBJECT_SIZE: u64 = 4;

#[derive(Clone, Copy)]
pub struct Place {
    instruction: Instruction,
    pub kind: Kind,
    pub is_runtime: bool,
    is_go: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Access(Touch),
    /// A read and a write in one instruction without a lock. Another core can come between them.
    Update,
    Call(Callee),
    SystemCall,
    /// A goroutine has been made, and is in rax.
    Birth,
    /// It touches nothing, and lies between two visits to a place that a loop or function may visit alone.
    Milestone,
}

impl Image {
    /// Sorted.
    pub fn places(&self) -> &[u64] {
        self.places.get_or_init(|| {
            let (mut places, constants) =
                (Vec::new(), [".rodata", ".got", ".data.rel.ro"].map(|name| self.section(name)));
            let constants: Vec<_> = constants.into_iter().flatten().collect();
            for function in self.unwound_functions() {
                // With symbols, the calls into the C library say all.
                if self.is_stripped || !self.runtime.contains(&function.start) {
                    self.add_places(function, &constants, &mut places);
                }
            }
            for function in self.go().into_iter().flat_map(Table::functions) {
                if function.is_studied() {
                    self.add_places(function.range, &constants, &mut places);
                }
            }
            let creator = self.go_creator.iter().flat_map(|creator| self.decoder(creator.clone()));
            places.extend(creator.filter(|i| i.mnemonic() == Mnemonic::Ret).map(|i| i.ip()));
            places.sort_unstable();
            places.dedup();
            places
        })
    }

    /// Adds none if the function does not decode cleanly, as when data lies within it.
    fn add_places(&self, function: Range<u64>, constants: &[Range<u64>], places: &mut Vec<u64>) {
        let (known, mut has_frame) = (places.len(), false);
        for instruction in self.decoder(function) {
            if instruction.is_invalid() {
                return places.truncate(known);
            }
            has_frame |= instruction.mnemonic() == Mnemonic::Mov
                && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP);
            let is_private = match instruction.memory_base() {
                Register::RSP => !instruction.has_lock_prefix(),
                Register::RBP => has_frame && !instruction.has_lock_prefix(),
                Register::R14 => self.goroutine_id.is_some(),
                Register::RIP => {
                    constants.iter().any(|range| range.contains(&instruction.ip_rel_memory_address()))
                }
                _ => instruction.segment_prefix() == Register::FS,
            };
            let is_call =
                instruction.mnemonic() == Mnemonic::Syscall || self.callee_of(&instruction).is_some();
            let is_milestone = match instruction.flow_control() {
                FlowControl::Return => places.len() == known + 1,
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                    places[known..].last().is_some_and(|last| *last >= instruction.near_branch_target())
                }
                _ => false,
            };
            // Of the C library's own accesses, only locks say something about the program.
            let is_atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
            let is_private = is_private || (self.runtime.contains(&instruction.ip()) && !is_atomic);
            if is_call || is_milestone || (!is_private && accesses_memory(&instruction)) {
                places.push(instruction.ip());
            }
        }
    }

    fn callee_of(&self, instruction: &Instruction) -> Option<Callee> {
        match (instruction.mnemonic(), instruction.op0_kind()) {
            _ if self.runtime.contains(&instruction.ip()) => None,
            (Mnemonic::Call | Mnemonic::Jmp, OpKind::NearBranch64) => {
                self.callee(instruction.near_branch64())
            }
            (Mnemonic::Call | Mnemonic::Jmp, OpKind::Memory) => {
                self.callee(instruction.ip_rel_memory_address())
            }
            _ => None,
        }
    }

    pub fn place(&self, address: u64) -> Place {
        let instruction = self.instruction(address);
        let mut factory = InstructionInfoFactory::new();
        let access = factory.info(&instruction).used_memory().first().map(|memory| memory.access());
        let kind = match (instruction.mnemonic(), access) {
            (Mnemonic::Syscall, _) => Kind::SystemCall,
            _ if self.go_creator.as_ref().is_some_and(|creator| creator.contains(&address)) => Kind::Birth,
            _ if !accesses_memory(&instruction) => Kind::Milestone,
            (Mnemonic::Xchg, _) => Kind::Access(Touch::Swap),
            (Mnemonic::Cmpxchg | Mnemonic::Cmpxchg16b | Mnemonic::Bts, _) => Kind::Access(Touch::Claim),
            _ if instruction.has_lock_prefix() => Kind::Access(Touch::Count),
            (_, Some(OpAccess::ReadWrite)) => Kind::Update,
            (_, Some(OpAccess::Write | OpAccess::CondWrite)) => Kind::Access(Touch::Write),
            _ => Kind::Access(Touch::Read),
        };
        let kind = self.callee_of(&instruction).map_or(kind, Kind::Call);
        Place { instruction, kind, is_runtime: self.is_runtime(address), is_go: self.goroutine_id.is_some() }
    }
}

fn accesses_memory(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop)
        && instruction.flow_control() != FlowControl::IndirectBranch
}

impl Place {
    pub fn is_loader(&self) -> bool {
        self.kind == Kind::Call(Callee::Loader)
    }

    /// What a thread with these registers, stopped before the instruction, is about to touch.
    pub fn touch(&self, registers: &Registers) -> Option<(Touch, Range<u64>)> {
        let (callee, [first, second]) = match self.kind {
            Kind::Access(Touch::Swap) if self.stores_zero(registers) => {
                return Some((Touch::Release, self.operand(registers)?));
            }
            Kind::Access(touch) => return Some((touch, self.operand(registers)?)),
            Kind::Update => return Some((Touch::Write, self.operand(registers)?)),
            Kind::Call(callee) if self.is_go => (callee, [registers.rax, registers.rbx]),
            Kind::Call(callee) => (callee, [registers.rdi, registers.rsi]),
            Kind::SystemCall => (Callee::in_kernel(registers.rax)?, [registers.rdi, registers.rsi]),
            Kind::Birth | Kind::Milestone => return None,
        };
        match callee {
            Callee::First(touch) => Some((touch, first..first.saturating_add(OBJECT_SIZE))),
            Callee::Second(touch) => Some((touch, second..second.saturating_add(OBJECT_SIZE))),
            Callee::Loader => None,
        }
    }

    fn stores_zero(&self, registers: &Registers) -> bool {
        let register = self.instruction.op1_register();
        registers.value(register).is_some_and(|value| value.trailing_zeros() as usize >= register.size() * 8)
    }

    fn operand(&self, registers: &Registers) -> Option<Range<u64>> {
        let instruction = &self.instruction;
        let operand = instruction.op_kinds().position(|kind| kind == OpKind::Memory)?;
        let address =
            instruction.virtual_address(operand as u32, 0, |register, _, _| registers.value(register))?;
        let bias = if instruction.is_ip_rel_memory_operand() {
            registers.rip.wrapping_sub(instruction.ip())
        } else {
            0
        };
        let address = address.wrapping_add(bias);
        Some(address..address.checked_add(instruction.memory_size().size() as u64)?)
    }
}
