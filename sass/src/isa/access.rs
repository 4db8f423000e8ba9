//! The bytes that an instruction reads or writes in memory.

use gpusafe_plan::Operation;
use smallvec::{SmallVec, smallvec};

use super::{Arch, Instruction, Predicate, RZ, Tile, URZ, Word, op};

/// The memory that an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// Device or host memory.
    Global,
    /// Any of the others, by the window that the address lies in.
    Generic,
    /// A block's shared memory.
    Shared,
    /// A thread's stack.
    Local,
}

/// One address of a memory instruction: `base * scale + uniform + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// Where it goes.
    pub space: Space,
    /// What it does there.
    pub operation: Operation,
    /// A general register; the first of two in global or generic space.
    pub base: u8,
    /// What `base` is multiplied by, as a power of two.
    pub scale: u8,
    /// A uniform register, or [`URZ`].
    pub uniform: u8,
    /// The constant part.
    pub offset: i32,
    /// The size, which the address must be a multiple of.
    pub bytes: u8,
    /// Of a plain store to global or generic space: the first register of its value. Else [`RZ`].
    pub value: u8,
    /// Besides the guard, what must hold for the access to happen.
    pub condition: Predicate,
    /// If the warp acts as one, how many of its lanes give an address.
    pub lanes: Option<u8>,
    /// The address's low bits are the number of bytes at the end that are not read.
    pub partial: bool,
    /// It has no hot check. Its address is in `uniform` alone, which for 64 bits is a pair.
    pub is_uniform: bool,
    /// Of a bulk copy: the uniform register whose low half counts its pieces of `bytes`.
    pub bulk: Option<u8>,
    /// Of a warpgroup's product: the factor whose descriptor starts at `uniform`.
    pub tile: Option<Tile>,
    /// It is an atomic on two 16-bit floating-point numbers.
    pub is_pair_of_halves: bool,
    /// Other threads wait for it to complete, so it cannot be skipped.
    pub is_awaited: bool,
    /// Threads may repeat it until another thread changes the result.
    pub synchronises: bool,
    /// It is a load that sees what the host writes meanwhile, as a volatile one does.
    pub sees_host: bool,
}

impl Access {
    /// Whether its address has 64 bits.
    pub fn is_wide(&self) -> bool {
        matches!(self.space, Space::Global | Space::Generic)
    }
}

pub(super) fn load_bytes(word: Word) -> u8 {
    [1, 1, 2, 2, 4, 8, 16, 16][usize::from(word.small(73, 3))]
}

pub(super) fn atomic_bytes(word: Word, arch: Arch) -> u8 {
    let is_float = matches!(
        word.opcode(),
        op::ATOM_FLOAT | op::ATOMG_FLOAT | op::RED_FLOAT
    );
    let is_shared = matches!(word.opcode(), op::ATOMS | op::ATOMS_CAS | op::REDAS);
    match (is_float, arch) {
        _ if word.opcode() == op::LDGMC_FLOAT => {
            [4, 8, 16, 4, 8, 16, 4, 4, 4, 4, 4, 4, 4, 8, 16, 8][usize::from(word.small(73, 4))]
        }
        (true, _) => match word.small(73, 4) {
            15 => 8,
            kind => 4 << (kind % 3),
        },
        (false, Arch::Ampere) if !is_shared => {
            [4, 4, 8, 4, 4, 8, 8, 4][usize::from(word.small(73, 3))]
        }
        (false, _) => [4, 4, 8, 8, 16, 4, 4, 4][usize::from(word.small(73, 3))],
    }
}

impl Instruction {
    /// Its addresses: none for most instructions, and two for a copy. None if it goes to memory in
    /// a way that cannot be checked.
    pub fn accesses(&self) -> Option<SmallVec<[Access; 2]>> {
        use Operation::{Atomic, Read, Write};
        let (space, operation) = match self.opcode() {
            op::LD => (Space::Generic, Read),
            op::ST => (Space::Generic, Write),
            op::ATOM | op::ATOM_CAS | op::ATOM_FLOAT => (Space::Generic, Atomic),
            op::LDG => (Space::Global, Read),
            op::STG => (Space::Global, Write),
            op::ATOMG | op::ATOMG_CAS | op::ATOMG_FLOAT | op::RED | op::RED_FLOAT => {
                (Space::Global, Atomic)
            }
            op::LDS | op::LDSM => (Space::Shared, Read),
            op::STS | op::STSM => (Space::Shared, Write),
            op::ATOMS | op::ATOMS_CAS => (Space::Shared, Atomic),
            op::LDL => (Space::Local, Read),
            op::STL => (Space::Local, Write),
            op::LDGSTS => return self.copy(),
            op::UBLKCP | op::UBLKRED => return self.bulk_copy(),
            op::SYNCS | op::SYNCS_UNIFORM => return self.barrier(),
            op::HGMMA..=op::QGMMA => return Some(self.factors()),
            // It reads the memory of several GPUs.
            op::LDGMC | op::LDGMC_FLOAT => return None,
            op::STAS => (Space::Shared, Write),
            op::REDAS => (Space::Shared, Atomic),
            _ => return Some(SmallVec::new()),
        };
        let (word, opcode) = (self.word, self.opcode());
        let is_swap = matches!(opcode, op::ATOM_CAS | op::ATOMG_CAS | op::ATOMS_CAS);
        let is_exchange =
            matches!(opcode, op::ATOM | op::ATOMG | op::ATOMS) && word.small(87, 4) == 8;
        let has_uniform = word.bit(91) && !is_swap;
        let long_offset = matches!(opcode, op::LD | op::ST) && !has_uniform;
        let offset = if long_offset {
            word.signed(32, 32)
        } else {
            word.signed(40, 24)
        };
        let mut access = Access {
            offset: offset.try_into().ok()?,
            synchronises: is_swap || is_exchange,
            ..self.plain_access(space, operation)
        };
        if operation == Atomic {
            access.bytes = atomic_bytes(word, self.arch);
            access.is_pair_of_halves = match self.arch {
                Arch::Ampere => space != Space::Shared && word.small(73, 3) == 4,
                Arch::Hopper => {
                    matches!(opcode, op::ATOM_FLOAT | op::ATOMG_FLOAT | op::RED_FLOAT)
                        && matches!(word.small(73, 4), 0 | 3)
                }
            };
        }
        if has_uniform {
            access.uniform = word.small(if operation == Read { 32 } else { 64 }, 6);
        }
        match space {
            Space::Global | Space::Generic => {
                let (descriptor, wide) = match (operation, opcode) {
                    (Atomic, op::RED | op::RED_FLOAT) => (71, 90),
                    (Atomic, _) => (71, 70),
                    _ => (76, 90),
                };
                let is_plain = !has_uniform
                    || word.bit(wide) && (word.bit(descriptor) || access.uniform == URZ);
                access.is_uniform = !is_plain && access.base == RZ && !word.bit(descriptor);
                if !word.bit(72) || !(is_plain || access.is_uniform) {
                    return None;
                }
                if is_plain {
                    access.uniform = URZ;
                }
                if operation == Write {
                    access.value = word.small(if long_offset { 64 } else { 32 }, 8);
                }
                if operation == Read {
                    access.condition = self.load_condition();
                    access.synchronises = matches!(word.small(77, 4), 5 | 7 | 10);
                    access.sees_host = word.small(77, 4) == 10;
                }
            }
            Space::Shared if matches!(opcode, op::LDSM | op::STSM) => {
                (access.bytes, access.lanes) = (16, Some(8 << word.small(72, 2).min(2)));
            }
            Space::Shared if matches!(opcode, op::STAS | op::REDAS) => access.is_awaited = true,
            Space::Shared => access.scale = [0, 2, 3, 4][usize::from(word.small(78, 2))],
            // Then the uniform register is a descriptor.
            Space::Local if word.bit(76) => access.uniform = URZ,
            Space::Local => {}
        }
        Some(smallvec![access])
    }

    fn plain_access(&self, space: Space, operation: Operation) -> Access {
        Access {
            space,
            operation,
            base: self.word.small(24, 8),
            scale: 0,
            uniform: URZ,
            offset: 0,
            bytes: load_bytes(self.word),
            value: RZ,
            condition: Predicate::TRUE,
            lanes: None,
            partial: false,
            is_uniform: false,
            bulk: None,
            tile: None,
            is_pair_of_halves: false,
            is_awaited: false,
            synchronises: false,
            sees_host: false,
        }
    }

    /// `HGMMA` and its kin, which all warps of a warpgroup must run.
    fn factors(&self) -> SmallVec<[Access; 2]> {
        let factor = |(uniform, tile)| Access {
            base: RZ,
            uniform,
            bytes: 16,
            tile: Some(tile),
            is_awaited: true,
            ..self.plain_access(Space::Shared, Operation::Read)
        };
        self.tiles().map(factor).collect()
    }

    /// `SYNCS`, on an `mbarrier`.
    fn barrier(&self) -> Option<SmallVec<[Access; 2]>> {
        let word = self.word;
        let (base, uniform) = if self.is_uniform() {
            (RZ, word.small(24, 6))
        } else {
            (word.small(24, 8), word.small(64, 6))
        };
        let offset = word.signed(40, 24).try_into().ok()?;
        Some(smallvec![Access {
            base,
            uniform,
            offset,
            bytes: 8,
            is_awaited: true,
            ..self.plain_access(Space::Shared, Operation::Atomic)
        }])
    }

    /// `UBLKCP` and `UBLKRED`, which one thread starts for all.
    fn bulk_copy(&self) -> Option<SmallVec<[Access; 2]>> {
        let word = self.word;
        let side = |field, is_shared, operation| Access {
            base: RZ,
            uniform: word.small(field, 6),
            bytes: 16,
            is_uniform: true,
            bulk: Some(word.small(64, 6)),
            is_awaited: true,
            ..self.plain_access(
                if word.bit(is_shared) {
                    Space::Shared
                } else {
                    Space::Global
                },
                operation,
            )
        };
        let change = if word.opcode() == op::UBLKRED {
            Operation::Atomic
        } else {
            Operation::Write
        };
        (!self.is_guarded()).then(|| smallvec![side(24, 74, Operation::Read), side(32, 73, change)])
    }

    /// `LDGSTS`, which copies from global to shared memory.
    fn copy(&self) -> Option<SmallVec<[Access; 2]>> {
        let word = self.word;
        let source = Access {
            offset: word.signed(32, 12).try_into().ok()?,
            condition: word.predicate(87),
            partial: word.bit(82),
            ..self.plain_access(Space::Global, Operation::Read)
        };
        let adds_to_target = word.form() == 6;
        let target = Access {
            base: word.small(16, 8),
            uniform: if adds_to_target {
                word.small(64, 6)
            } else {
                URZ
            },
            offset: word.signed(44, 20).try_into().ok()?,
            ..self.plain_access(Space::Shared, Operation::Write)
        };
        let is_plain = adds_to_target || word.bit(76) || word.small(64, 6) == URZ;
        (word.bit(70) && is_plain).then(|| smallvec![source, target])
    }
}
