//! Decides, for each access, what it is compared with.

use std::collections::BTreeMap;
use std::ops::Range;

use gpusafe_plan::{Counts, Operation};
use rustc_hash::FxHashSet;

use crate::Options;
use crate::analysis::{Address, Addresses, Array, Known, Origin, RootSet, Rounding, Source, Value};
use crate::cubin::Kernel;
use crate::isa::product::Extent;
use crate::isa::{Access, Arch, Predicate, RZ, STACK_POINTER, Space, Timing, URZ, op};

/// The most objects that one access is compared with. The host joins those beyond.
const MAX_RANGES: u8 = 4;

/// The roots of an address, of which the host finds those that point into an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub roots: RootSet,
    /// How many objects the address may lie in.
    pub ranges: u8,
    /// Only 32-bit offsets are added, so it cannot be meant for another object.
    pub narrow: bool,
    /// The pointer may come from elsewhere, too.
    pub doubtful: bool,
}

/// Addresses that are likely to lie in the same object, which the warp remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub source: Source,
    /// The group whose object is remembered at first.
    pub group: Option<usize>,
}

impl Class {
    /// Whether a miss tries the table of placed objects before it asks for a verdict.
    pub fn is_refilled(self, arch: Arch) -> bool {
        arch == Arch::Hopper && !matches!(self.source, Source::Indexed(_))
    }
}

/// A part of a block's shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: u32,
    /// None for the end of all of it, which depends on the launch.
    pub end: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// The objects of a [`Group`].
    Roots(usize),
    /// The last object of a [`Class`].
    Cached(usize),
    /// One of [`Sites::arrays`], or all the block's shared memory.
    Shared(Span),
    /// All the block's shared memory, for a tile of a warpgroup's product.
    Tile(Extent),
    /// The stack, from the stack pointer on. With that pointer's distance from the top, if it is fixed.
    Local(Option<i32>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alignment {
    /// It is aligned, or the GPU is left to find out.
    Untested,
    /// It is aligned if its roots are, which the host sees.
    ByRoots,
    Tested,
}

/// What is compared with the pattern of unwritten memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// What the memory holds before the access.
    Read,
    /// The value that it stores.
    Stored,
}

impl Content {
    fn of(access: &Access) -> Option<Self> {
        match access.operation {
            _ if !access.is_wide() => None,
            Operation::Read => Some(Self::Read),
            // An exchange may be how the memory gets its first value.
            Operation::Atomic => (!access.synchronises).then_some(Self::Read),
            _ => (access.value != RZ && access.bytes >= 4).then_some(Self::Stored),
        }
    }
}

/// An access that needs a check.
#[derive(Clone, Debug)]
pub struct Site {
    /// Its instruction.
    pub index: usize,
    pub access: Access,
    pub bounds: Bounds,
    /// The bytes that the program uses, from the start of the access.
    pub used: Range<u8>,
    /// The value of its uniform register, if that is fixed.
    pub uniform: Option<i32>,
    pub alignment: Alignment,
    /// It cannot lie before the start of its bounds.
    pub starts_inside: bool,
    /// How far the stack pointer is from the top of the stack there, if that is fixed.
    pub stack_depth: Option<i32>,
    /// A scoreboard may tell when its address is ready.
    pub is_async: bool,
    pub content: Option<Content>,
}

#[derive(Debug, Default)]
pub struct Sites {
    /// In the order of the code.
    pub list: Vec<Site>,
    pub groups: Vec<Group>,
    pub classes: Vec<Class>,
    /// The variables in shared memory, each up to the next. Empty unless there are several.
    pub arrays: Vec<Span>,
    pub counts: Counts,
    all_shared: Span,
}

/// The index of `item` in `list`, which gets it if it is new.
pub fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter()
        .position(|other| *other == item)
        .unwrap_or_else(|| {
            list.push(item);
            list.len() - 1
        })
}

impl Sites {
    pub fn classify(kernel: &Kernel<'_>, addresses: &Addresses, options: &Options) -> Self {
        let mut sites = Self {
            arrays: arrays(kernel, addresses),
            all_shared: Span {
                start: kernel.shared_start(),
                end: None,
            },
            ..Self::default()
        };
        // The device runtime, and the kernels that it launches, have no checks.
        sites.counts.unchecked = addresses.uncheckable + u32::from(kernel.in_module);
        let widened: BTreeMap<_, _> = kernel.widened_loads().collect();
        let (listed, spills): (FxHashSet<_>, FxHashSet<_>) =
            (kernel.listed().collect(), kernel.spills().collect());
        let shared = kernel.shared_start().into()..kernel.static_shared_end().cast_signed();
        for (&index, accesses) in &addresses.accesses {
            let never_runs = kernel.code[index].word.guard() == Predicate::FALSE;
            for address in accesses.iter().filter(|_| !never_runs) {
                if let Some(tile) = address.access.tile {
                    match is_last_product(kernel, index) && !listed.contains(&index) {
                        true => {
                            sites.add_tile(index, address, tile.extent(address.high.as_constant()))
                        }
                        false => sites.counts.unchecked += 1,
                    }
                } else if spills.contains(&index)
                    || !address.access.is_uniform && is_safe(address, &shared)
                {
                    sites.counts.safe += 1;
                } else if !address.access.is_uniform
                    && (listed.contains(&index) || kernel.code[index].timing() == Timing::Control)
                {
                    sites.counts.unchecked += 1;
                } else {
                    let is_tolerated =
                        address.access.is_wide() && options.tolerance.covers(&address.access);
                    sites.add(
                        index,
                        address,
                        is_tolerated.then_some(1).or(widened.get(&index).copied()),
                        Content::of(&address.access).filter(|_| options.uninitialised),
                    );
                }
            }
        }
        sites
    }

    fn add(
        &mut self,
        index: usize,
        address: &Address,
        used_bytes: Option<u32>,
        content: Option<Content>,
    ) {
        let (
            access,
            Address {
                low, high, uniform, ..
            },
        ) = (address.access, address);
        let roots = low.roots & high.roots;
        let offset = low.shifted_left(access.scale.into()).plus(*uniform);
        let stack_depth = address.stack_depth();
        let (bounds, zeros) = match access.space {
            Space::Global | Space::Generic => match self.global_bounds(address) {
                // A root that is an offset may make up for one that is a pointer.
                bounds @ Bounds::Roots(_)
                    if roots == low.roots
                        && (roots.iter().count() <= low.choices.into()
                            || low.rounding == Rounding::Aligned) =>
                {
                    (bounds, low.zeros)
                }
                bounds => (bounds, low.scalar().zeros),
            },
            Space::Shared => (
                Bounds::Shared(self.span(address, offset)),
                low.scalar().zeros + access.scale,
            ),
            Space::Local => (Bounds::Local(stack_depth), low.scalar().zeros),
        };
        let needed = access.bytes.trailing_zeros();
        let is_rounded = low.rounding == Rounding::Down && access.bytes <= 4;
        let others_are_aligned = access
            .offset
            .trailing_zeros()
            .min(uniform.scalar().zeros.into())
            >= needed;
        let alignment = match (u32::from(zeros) >= needed, bounds) {
            _ if needed == 0 || is_rounded || access.partial || !others_are_aligned => {
                Alignment::Untested
            }
            (true, Bounds::Roots(_)) if low.rounding != Rounding::Aligned => Alignment::ByRoots,
            (true, _) => Alignment::Untested,
            (false, _) => Alignment::Tested,
        };
        let used = match used_bytes.map(|used| used & ((1 << access.bytes) - 1)) {
            Some(used @ 1..) => {
                [used.trailing_zeros(), used.ilog2() + 1].map(|byte| byte.to_le_bytes()[0])
            }
            // The way to change a byte or a half with an atomic on the word around it.
            _ if is_rounded && !matches!(bounds, Bounds::Local(_)) => [0, 1],
            _ => [0, access.bytes],
        };
        self.list.push(Site {
            index,
            access,
            bounds,
            used: used[0]..used[1],
            uniform: uniform.as_constant().map(u32::cast_signed),
            alignment,
            stack_depth,
            starts_inside: matches!((bounds, offset.least), (Bounds::Shared(span), Some(least)) if i64::from(least) + i64::from(access.offset) >= span.start.into()),
            is_async: low.is_async || uniform.is_async || high.is_async && access.is_wide(),
            content,
        });
    }

    fn add_tile(&mut self, index: usize, address: &Address, extent: Extent) {
        self.list.push(Site {
            index,
            access: address.access,
            bounds: Bounds::Tile(extent),
            used: 0..address.access.bytes,
            uniform: None,
            alignment: Alignment::Untested,
            starts_inside: true,
            stack_depth: address.stack_depth(),
            is_async: address.uniform.is_async,
            content: None,
        });
    }

    fn span(&self, Address { access, .. }: &Address, offset: Value) -> Span {
        // Fixed addresses all count from the first variable. Some accesses go to other blocks.
        let is_plain = offset.known == Known::Nothing && !access.is_awaited && !access.is_uniform;
        let own = self
            .arrays
            .iter()
            .find(|array| is_plain && offset.array == Array::At(array.start));
        own.copied().unwrap_or(self.all_shared)
    }

    fn global_bounds(&mut self, Address { low, high, .. }: &Address) -> Bounds {
        let roots = low.roots & high.roots;
        let source = if high.source == Source::None {
            Source::None
        } else {
            high.source.min(low.source)
        };
        let doubtful = source != Source::None || low.origin.max(high.origin) == Origin::Other;
        let choices = if low.subtracts && high.subtracts {
            MAX_RANGES
        } else {
            low.choices.max(high.choices)
        };
        let ranges = roots.iter().zip(1..=choices.clamp(1, MAX_RANGES)).last();
        let group = ranges.map(|(_, ranges)| Group {
            roots,
            ranges,
            narrow: high.narrow && !doubtful,
            doubtful,
        });
        match group.map(|group| intern(&mut self.groups, group)) {
            Some(group) if !doubtful => Bounds::Roots(group),
            group => Bounds::Cached(intern(&mut self.classes, Class { source, group })),
        }
    }

    /// Holds accesses to the roots that they most likely have, where no object can be remembered.
    pub fn do_without_caches(&mut self) {
        for site in &mut self.list {
            if let Bounds::Cached(class) = site.bounds
                && let Class {
                    group: Some(group), ..
                } = self.classes[class]
            {
                site.bounds = Bounds::Roots(group);
            }
        }
    }

    /// Whether a legal access may well lie in an object that is not among its roots'.
    pub fn look_up(&self) -> bool {
        self.list.iter().any(|site| match site.bounds {
            Bounds::Cached(class) => !matches!(
                self.classes[class],
                Class {
                    source: Source::Indexed(_),
                    ..
                } | Class {
                    source: Source::None,
                    group: Some(_)
                }
            ),
            Bounds::Roots(_) | Bounds::Shared(_) | Bounds::Tile(_) | Bounds::Local(_) => false,
        })
    }

    /// The sites of instruction `index`, by their place in the list.
    pub fn at(&self, index: usize) -> Range<usize> {
        let first = self.list.partition_point(|site| site.index < index);
        first
            ..first
                + self.list[first..]
                    .iter()
                    .take_while(|site| site.index == index)
                    .count()
    }
}

fn arrays(kernel: &Kernel<'_>, addresses: &Addresses) -> Vec<Span> {
    let starts = addresses
        .shared_arrays
        .range(kernel.arch.reserved_shared_bytes()..);
    // All `extern` arrays are the same memory.
    let ends = starts.clone().skip(1).map(Some).chain([None]);
    let spans = starts.zip(ends).map(|(&start, end)| Span {
        start,
        end: end
            .copied()
            .filter(|_| u64::from(start) < kernel.static_shared_end()),
    });
    spans
        .filter(|span| span.start > kernel.shared_start() || span.end.is_some())
        .collect()
}

/// Whether no product follows the one at `index` before the warpgroup synchronises. A check before
/// each would starve the tensor cores, and such a series ends in its highest addresses.
fn is_last_product(kernel: &Kernel<'_>, index: usize) -> bool {
    let mut series = kernel.code[index + 1..]
        .iter()
        .take_while(|one| one.opcode() != op::WARPGROUP);
    !series.any(|one| one.is_product() && one.accesses().is_some_and(|tiles| !tiles.is_empty()))
}

/// Whether it is in bounds and aligned in every launch.
fn is_safe(address: &Address, shared: &Range<i64>) -> bool {
    let access = address.access;
    let base = if access.scale == 0 {
        address.low
    } else {
        address.low.shifted_left(access.scale.into())
    };
    let (start, bounds) = match (
        access.space,
        base.plus(address.uniform).known,
        address.stack_pointer,
    ) {
        (Space::Shared, Known::Constant(start), _) => (start.cast_signed(), shared.clone()),
        (Space::Local, Known::Stack(start), Known::Stack(depth)) => (start, depth.into()..0),
        // The frame of a function that is called at several depths.
        (Space::Local, ..) => {
            return access.base == STACK_POINTER && access.uniform == URZ && access.offset >= 0;
        }
        _ => return false,
    };
    let (start, bytes) = (
        i64::from(start) + i64::from(access.offset),
        i64::from(access.bytes),
    );
    bounds.start <= start && start + bytes <= bounds.end && start % bytes == 0
}
