//! The parameter that a checked kernel has beyond its own: where each bound lies in it, and how the
//! host fills it for a launch.
//!
//! After a header come the limits, which hot checks compare with and which have their offsets folded
//! in. Then come the starts and the ends of the objects as they are, and the gaps around them, which the
//! slow path reads. A gap is given as one more than it is, so that zero stands for an endless one.

use std::ops::{BitOr, Range};

use gpusafe_plan::{Gaps, Launch, Param, Resolved};
use gpusafe_uapi::device::{ADDRESS_LIMIT, NULL_BYTES};
use smallvec::SmallVec;

use crate::Refusal;
use crate::analysis::{Addresses, Root, Source};
use crate::checks::{Checks, Test};
use crate::cubin::Kernel;
use crate::isa::product::{LEADING_SHIFT, UNIT_SHIFT};
use crate::links::Links;
use crate::sites::{Bounds, Group, Sites, Span, intern};

/// The fields of the header, in bytes from its start.
pub mod header {
    /// [`super::Environment::tables`].
    pub const TABLES: u32 = 0;
    /// [`super::Environment::heap`].
    pub const HEAP: u32 = 8;
    /// The end of a block's shared memory.
    pub const SHARED_END: u32 = 16;
    /// [`super::Environment::cluster_blocks`].
    pub const CLUSTER_BLOCKS: u32 = 20;
    /// [`super::Environment::launch`].
    pub const LAUNCH: u32 = 24;
    /// [`crate::links::Links::constants`].
    pub const CONSTANTS: u32 = 32;
    /// Not zero if the kernel may find objects in the gaps of a window.
    pub const MEETS_UNKNOWN: u32 = 40;
    pub(super) const BYTES: u32 = 48;
}

/// The start and the end of a range that no address lies in.
pub const NOTHING: u64 = 1 << 62;
/// A shared address holds the block's rank in its cluster from this bit up.
pub const RANK_SHIFT: u32 = 24;
/// Numbers below this are not taken for pointers into memory that the host does not know.
const LEAST_POINTER: u64 = 1 << 32;
/// The most that an instruction can name of the bank that holds the parameters.
const BANK_BYTES: u32 = 0x7ff8;
const WORD: u32 = 8;

/// What a launch's bounds depend on besides its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Environment<'a> {
    /// The tables that lookups try first: the GPU's copy, or the host's.
    pub tables: u64,
    /// The context's device heap, or zero.
    pub heap: u64,
    /// [`crate::Rewritten::variables`].
    pub variables: &'a [u64],
    /// The kernel's static shared memory, as CUDA reports it.
    pub static_shared: u32,
    /// Blocks in a cluster; one without clusters.
    pub cluster_blocks: u32,
    /// A number for the launch, which its records repeat.
    pub launch: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Limit {
    /// The least and the greatest address for each range of a group.
    Roots {
        group: usize,
        bytes: Range<i32>,
        alignment: u8,
    },
    /// The greatest value of an address register.
    Shared { span: Span, end: i32, scale: u8 },
    /// In its high half, the greatest address field for a tile of so many bytes.
    Tile(u32),
}

#[derive(Clone, Debug)]
enum Pointer {
    Param(u32),
    /// Its place in [`Environment::variables`], and its size.
    Variable(usize, u64),
}

#[derive(Clone, Debug)]
pub struct Parameter {
    pub place: Param,
    /// Where the kernel's own parameters start in their bank.
    bank_start: u32,
    reserved_shared: u32,
    constants: u64,
    limits: Vec<Limit>,
    /// The first word of each limit, and the end of the last.
    limit_words: Vec<u32>,
    /// The first objects.
    arrays: Vec<Span>,
    groups: Vec<(Group, SmallVec<[Pointer; 2]>)>,
    /// The first object of each group, and the end of the last.
    group_objects: Vec<u32>,
    /// The parameters that arrays of pointers may lie in. An object for each word follows the groups'.
    indexed: Range<u32>,
}

fn starts(first: u32, sizes: impl Iterator<Item = u32>) -> Vec<u32> {
    let ends = sizes.scan(first, |sum, size| {
        Some(*sum + size).inspect(|&end| *sum = end)
    });
    [first].into_iter().chain(ends).collect()
}

impl Limit {
    fn of(test: &Test) -> Option<Self> {
        match test.subject.bounds {
            Bounds::Roots(group) => Some(Self::Roots {
                group,
                bytes: test.bytes.clone(),
                alignment: test.root_alignment,
            }),
            Bounds::Shared(span) => Some(Self::Shared {
                span,
                end: test.bytes.end,
                scale: test.subject.scale,
            }),
            Bounds::Tile(extent) => Some(Self::Tile(extent.bytes)),
            Bounds::Cached(_) | Bounds::Local(_) => None,
        }
    }
}

impl Parameter {
    pub fn lay_out(
        kernel: &Kernel<'_>,
        addresses: &Addresses,
        links: &Links,
        sites: &Sites,
        checks: &Checks,
    ) -> Result<Self, Refusal> {
        let (bank_start, own_bytes) = (kernel.arch.parameter_base(), kernel.param_bytes());
        let mut limits = Vec::new();
        for limit in checks
            .0
            .iter()
            .flat_map(|check| &check.tests)
            .filter_map(Limit::of)
        {
            intern(&mut limits, limit);
        }
        let pointer = |root: usize| match &addresses.roots[root] {
            Root::Param(offset) => Some(Pointer::Param(*offset)),
            Root::Variable(variable) => links
                .number(variable)
                .map(|number| Pointer::Variable(number, variable.size)),
        };
        let words = |limit: &Limit| match limit {
            Limit::Roots { group, .. } => 2 * u32::from(sites.groups[*group].ranges),
            Limit::Shared { .. } | Limit::Tile(_) => 1,
        };
        let arrays = sites.classes.iter().filter_map(|class| match class.source {
            Source::Indexed(load) => kernel.code[load as usize].constant(),
            _ => None,
        });
        let first_array = arrays
            .map(|(_, offset, _)| {
                offset
                    .cast_unsigned()
                    .checked_sub(bank_start)
                    .filter(|&at| at < own_bytes)
                    .unwrap_or(0)
            })
            .min();
        let mut parameter = Self {
            place: Param {
                offset: own_bytes.next_multiple_of(WORD),
                size: 0,
            },
            bank_start,
            reserved_shared: kernel.arch.reserved_shared_bytes(),
            constants: links.constants.unwrap_or(0),
            limit_words: starts(0, limits.iter().map(words)),
            arrays: sites.arrays.clone(),
            limits,
            groups: sites
                .groups
                .iter()
                .map(|group| (*group, group.roots.iter().filter_map(pointer).collect()))
                .collect(),
            group_objects: starts(
                u32::try_from(sites.arrays.len()).map_err(Refusal::damaged)?,
                sites.groups.iter().map(|group| group.ranges.into()),
            ),
            indexed: first_array.map_or(0..0, |first| first..own_bytes / WORD * WORD),
        };
        parameter.place.size = parameter.first_object() + 3 * parameter.ends();
        if parameter.field(parameter.place.size) > BANK_BYTES {
            return Err(Refusal::Limit("parameters"));
        }
        Ok(parameter)
    }

    /// Where a field is in the bank.
    pub fn field(&self, offset: u32) -> u32 {
        self.bank_start + self.place.offset + offset
    }

    /// Where the limits of `test` are in the bank.
    pub fn limit(&self, test: &Test) -> u32 {
        let limit = Limit::of(test);
        let index = self
            .limits
            .iter()
            .position(|other| Some(other) == limit.as_ref());
        self.field(header::BYTES + WORD * self.limit_words[index.unwrap_or_default()])
    }

    fn first_object(&self) -> u32 {
        header::BYTES + WORD * self.limit_words[self.limits.len()]
    }

    /// How far the end of an object lies behind its start, and its gaps behind that.
    pub fn ends(&self) -> u32 {
        WORD * self.group_objects[self.groups.len()]
            + self.indexed.end.saturating_sub(self.indexed.start)
    }

    /// Where the starts of a group's objects are in the bank.
    pub fn objects(&self, group: usize) -> Range<u32> {
        let [start, end] = [group, group + 1]
            .map(|group| self.field(self.first_object() + WORD * self.group_objects[group]));
        start..end
    }

    /// Likewise for a variable in shared memory.
    pub fn array(&self, span: Span) -> Option<Range<u32>> {
        let (start, _) = (self.field(self.first_object())..)
            .step_by(WORD as usize)
            .zip(&self.arrays)
            .find(|(_, array)| **array == span)?;
        Some(start..start + WORD)
    }

    /// Likewise for the objects of pointers in arrays, and how far each is from its pointer.
    pub fn indexed_objects(&self) -> (Range<u32>, u32) {
        let start = self.field(self.first_object() + WORD * self.group_objects[self.groups.len()]);
        (
            start..self.field(self.first_object() + self.ends()),
            start - self.bank_start - self.indexed.start,
        )
    }

    /// Whether all the roots of a group are variables, whose bounds admit no doubt.
    pub fn is_exact(&self, group: usize) -> bool {
        !self.groups[group].0.doubtful
            && self.groups[group]
                .1
                .iter()
                .all(|pointer| matches!(pointer, Pointer::Variable(..)))
    }

    pub fn fill(
        &self,
        launch: &Launch<'_>,
        environment: &Environment<'_>,
        resolve: &mut dyn FnMut(u64) -> Resolved,
        out: &mut Vec<u8>,
    ) {
        let read = |offset: u32| {
            launch
                .params
                .get(offset as usize..)
                .and_then(|rest| rest.first_chunk())
                .map_or(0, |&word| u64::from_le_bytes(word))
        };
        let shared_end = self
            .reserved_shared
            .wrapping_add(environment.static_shared)
            .wrapping_add(launch.dynamic_shared);
        out.clear();
        out.resize(self.place.size as usize, 0);
        let (limits, objects) = out.split_at_mut(self.first_object() as usize);
        let count = (self.ends() / WORD) as usize;
        let (starts, rest) = objects.as_chunks_mut().0.split_at_mut(count);
        let (ends, gaps) = rest.split_at_mut(count);
        let mut places = starts.iter_mut().zip(&mut *ends).zip(gaps);
        let mut put = |(start, end): (u64, u64), gaps: Gaps| {
            if let Some((bounds, place)) = places.next() {
                (*bounds.0, *bounds.1) = (start.to_le_bytes(), end.to_le_bytes());
                let [below, above] = [gaps.below, gaps.above].map(|gap| gap.wrapping_add(1));
                *place = (u64::from(below) | u64::from(above) << 32).to_le_bytes();
            }
        };
        for span in &self.arrays {
            let end = span.end.unwrap_or(shared_end).max(span.start);
            put((span.start.into(), end.into()), Gaps::ENDLESS);
        }

        let root = |pointer: &Pointer| match *pointer {
            Pointer::Param(offset) => read(offset),
            Pointer::Variable(number, _) => environment.variables.get(number).map_or(0, |&at| at),
        };
        let mut candidate = |pointer: &Pointer| match (pointer, root(pointer)) {
            (Pointer::Param(_), value) => (value, resolve(value)),
            (Pointer::Variable(..), 0) => (0, Resolved::Unknown),
            (&Pointer::Variable(_, size), base) => (base, Resolved::live(base, size)),
        };
        for (group, pointers) in &self.groups {
            let (mut live, mut object, mut gaps) = (0, (0, 0), Gaps::ENDLESS);
            for pointer in pointers {
                let (_, resolved) = candidate(pointer);
                gaps = gaps.min(gaps_of(resolved));
                if let Resolved::Live { base, size, .. } = resolved {
                    (live, object) = (live + 1, (base, base.saturating_add(size)));
                }
            }
            // A framework empties the caches between two launches, so the usual case runs little code.
            if (live, group.ranges) == (1, 1) {
                put(object, gaps);
            } else {
                let mut put = |object| put(object, gaps);
                choose(*group, &mut pointers.iter().map(&mut candidate), &mut put);
            }
        }
        for value in self.indexed.clone().step_by(WORD as usize).map(read) {
            let is_pointer = (LEAST_POINTER..ADDRESS_LIMIT).contains(&value);
            match is_pointer.then(|| resolve(value)) {
                Some(resolved @ Resolved::Live { base, size, .. }) => {
                    put((base, base.saturating_add(size)), gaps_of(resolved));
                }
                _ => put((NOTHING, NOTHING), Gaps::ENDLESS),
            }
        }

        let mut places = limits.as_chunks_mut().0.iter_mut();
        let mut put = |word: u64| {
            if let Some(place) = places.next() {
                *place = word.to_le_bytes();
            }
        };
        put(environment.tables);
        put(environment.heap);
        put(u64::from(shared_end) | u64::from(environment.cluster_blocks) << 32);
        put(environment.launch);
        put(self.constants);
        put(launch.meets_unknown.into());
        for limit in &self.limits {
            match limit {
                Limit::Roots {
                    group,
                    bytes,
                    alignment,
                } => {
                    let roots = self.groups[*group].1.iter().map(root);
                    let is_aligned = roots
                        .fold(0, u64::bitor)
                        .is_multiple_of((*alignment).into());
                    for index in self.group_objects[*group]..self.group_objects[group + 1] {
                        let [start, end] =
                            [&starts, &ends].map(|words| u64::from_le_bytes(words[index as usize]));
                        put(if is_aligned {
                            start.saturating_add_signed(-i64::from(bytes.start))
                        } else {
                            NOTHING
                        });
                        put(end.saturating_add_signed(-i64::from(bytes.end)));
                    }
                }
                Limit::Shared { span, end, scale } => {
                    let last_rank =
                        i64::from(environment.cluster_blocks.saturating_sub(1)) << RANK_SHIFT;
                    put(((last_rank + i64::from(span.end.unwrap_or(shared_end))
                        - i64::from(*end))
                        >> scale)
                        .cast_unsigned());
                }
                Limit::Tile(bytes) => {
                    let greatest = (i64::from(shared_end) - i64::from(*bytes)) >> UNIT_SHIFT;
                    put((((greatest + 1) << LEADING_SHIFT) - 1).cast_unsigned());
                }
            }
        }
    }
}

fn gaps_of(resolved: Resolved) -> Gaps {
    resolved.neighbours().gaps().unwrap_or(Gaps::ENDLESS)
}

/// Gives `put` the start and end of what the roots of `group` point into: in order, apart, and as many
/// as the group has ranges.
#[cold]
fn choose(
    group: Group,
    candidates: &mut dyn Iterator<Item = (u64, Resolved)>,
    put: &mut dyn FnMut((u64, u64)),
) {
    let (mut live, mut dead) = (SmallVec::<[_; 4]>::new(), SmallVec::<[_; 4]>::new());
    let (mut has_unknown, wanted) = (false, usize::from(group.ranges));
    for (value, resolved) in candidates {
        match resolved {
            Resolved::Live { base, size, .. } => live.push((base, base.saturating_add(size))),
            Resolved::Dead { base: 0, .. } => {}
            Resolved::Dead { base, .. } => dead.push((base, base)),
            Resolved::Unknown => has_unknown |= (LEAST_POINTER..ADDRESS_LIMIT).contains(&value),
        }
    }
    // Without a pointer among the roots, a wide offset may be the whole address.
    let is_open =
        has_unknown && live.len() < wanted || live.is_empty() && dead.is_empty() && !group.narrow;
    let mut ranges = live;
    if is_open && !group.doubtful {
        ranges.push((NULL_BYTES, ADDRESS_LIMIT));
    }
    ranges.extend(dead.into_iter().take(wanted.saturating_sub(ranges.len())));
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        kept.1 = if overlaps { kept.1.max(next.1) } else { kept.1 };
        overlaps
    });
    let last_end = ranges.last().map_or(NOTHING, |last| last.1);
    if let Some(last) = ranges.get_mut(wanted - 1) {
        last.1 = last_end;
    }
    ranges.resize(wanted, (NOTHING, NOTHING));
    ranges.into_iter().for_each(put);
}
