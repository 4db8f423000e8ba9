//! Runs the threads of a block in turn, and the instructions that need several of them.

use std::ops::Range;

use super::memory::{Bytes, SHARED_START};
use super::program::points;
use super::thread::{State, Thread};
use super::{Call, Error, Gpu, Program, Result, Trace, alu, fail};
use gpusafe_ptx::ir::Instruction;

const WARP: usize = 32;

/// All that the threads of one block share.
pub struct Block<'r, 'a> {
    pub program: &'r Program<'a>,
    pub gpu: &'r mut Gpu,
    pub call: &'r Call,
    pub kernel: usize,
    pub params: &'r [u8],
    pub index: [u32; 3],
    pub shared: Bytes,
    pub trace: &'r mut Trace,
    pub oracle: bool,
}

fn is_barrier(inst: &Instruction<'_>) -> bool {
    matches!(inst.opcode, "bar" | "barrier") && !inst.has("warp")
}

fn lanes(mask: u64) -> impl Iterator<Item = usize> + Clone {
    (0..WARP).filter(move |lane| mask >> lane & 1 != 0)
}

fn mask_of(lanes: impl Iterator<Item = usize>) -> u64 {
    lanes.map(|lane| 1 << lane).sum()
}

impl<'r, 'a> Block<'r, 'a> {
    /// The shared addresses of the dynamic array.
    pub fn dynamic_shared(&self) -> Range<u64> {
        let start = self.program.functions[self.kernel].dynamic_shared_start();
        start..start + u64::from(self.call.dynamic_shared)
    }

    /// All of its shared addresses.
    pub fn all_shared(&self) -> Range<u64> {
        match self.call.dynamic_shared {
            0 => SHARED_START..self.program.functions[self.kernel].shared_end,
            _ => SHARED_START..self.dynamic_shared().end,
        }
    }

    pub fn run(mut self) -> Result<()> {
        let indexes = (0..).zip(points(self.call.block));
        let mut threads = indexes
            .map(|(rank, index)| Thread::new(&self, rank, index))
            .collect::<Result<Vec<_>>>()?;
        // Warps that have arrived at each barrier without waiting there.
        let mut arrived = [0; 16];
        loop {
            let mut progress = false;
            for warp in threads.chunks_mut(WARP) {
                for thread in warp
                    .iter_mut()
                    .filter(|thread| thread.state == State::Ready)
                {
                    thread.run(&mut self)?;
                    progress = true;
                }
                progress |= self.release_warp(warp)?;
            }
            progress |= self.release_barriers(&mut threads, &mut arrived)?;
            match threads.iter().find(|thread| thread.state != State::Done) {
                None => return Ok(()),
                Some(stuck) if !progress => {
                    return Err(stuck.locate(&self, Error("deadlock".into())));
                }
                Some(_) => {}
            }
        }
    }

    /// Runs each warp-wide instruction that all of its threads have reached.
    fn release_warp(&self, warp: &mut [Thread<'r, 'a>]) -> Result<bool> {
        let mut progress = false;
        for lane in 0..warp.len() {
            let Some(inst) = warp[lane].waits_at().filter(|inst| !is_barrier(inst)) else {
                continue;
            };
            let live = mask_of((0..warp.len()).filter(|&other| warp[other].state != State::Done));
            let members = if inst.opcode == "activemask" {
                mask_of(lanes(live).filter(|&other| {
                    warp[other]
                        .waits_at()
                        .is_some_and(|at| std::ptr::eq(at, inst))
                }))
            } else {
                let mask_at = |other: usize| {
                    Ok(warp[other]
                        .sources(self)?
                        .last()
                        .map_or(0, |mask| mask & live))
                };
                let members = mask_at(lane)?;
                if members >> lane & 1 == 0 {
                    return Err(
                        warp[lane].locate(self, Error("the thread is not in its own mask".into()))
                    );
                }
                let present = |other: usize| {
                    warp[other]
                        .waits_at()
                        .is_some_and(|at| at.mnemonic == inst.mnemonic)
                        && mask_at(other) == Ok(members)
                };
                if !lanes(members).all(present) {
                    continue;
                }
                members
            };
            let mut sources = vec![Vec::new(); WARP];
            for member in lanes(members) {
                sources[member] = warp[member].sources(self)?;
            }
            for member in lanes(members) {
                let results = exchange(inst, members, member, &sources);
                let results = results.map_err(|error| warp[member].locate(self, error))?;
                warp[member].resume(results)?;
            }
            progress = true;
        }
        Ok(progress)
    }

    fn release_barriers(
        &self,
        threads: &mut [Thread<'r, 'a>],
        arrived: &mut [u64; 16],
    ) -> Result<bool> {
        let mut progress = false;
        let mut waiting: [Vec<usize>; 16] = Default::default();
        let mut live_warps = 0;
        for (number, warp) in threads.chunks_mut(WARP).enumerate() {
            let mut live: Vec<_> = warp
                .iter_mut()
                .filter(|thread| thread.state != State::Done)
                .collect();
            let places: Option<Vec<_>> = live
                .iter()
                .map(|thread| thread.waits_at().filter(|at| is_barrier(at)))
                .collect();
            live_warps += u64::from(!live.is_empty());
            let Some(places @ [inst, ..]) = places.as_deref() else {
                continue;
            };
            let aligned = inst.opcode == "bar" || inst.has("aligned");
            if aligned && !places.iter().all(|at| std::ptr::eq(*at, *inst)) {
                return Err(live[0].locate(
                    self,
                    Error("a warp is split between aligned barriers".into()),
                ));
            }
            let id = usize::from(live[0].sources(self)?[0].to_le_bytes()[0] % 16);
            if inst.has("arrive") {
                arrived[id] += 1;
                live.iter_mut()
                    .try_for_each(|thread| thread.resume([0; 2]))?;
                progress = true;
            } else {
                waiting[id].push(number);
            }
        }
        for (warps, arrived) in waiting
            .iter()
            .zip(arrived)
            .filter(|(warps, _)| !warps.is_empty())
        {
            let mut members: Vec<_> = (0..)
                .zip(threads.iter_mut())
                .filter(|(rank, _)| warps.contains(&(rank / WARP)))
                .map(|(_, thread)| thread)
                .collect();
            members.retain(|thread| thread.state != State::Done);
            let sources = members
                .iter()
                .map(|thread| thread.sources(self))
                .collect::<Result<Vec<_>>>()?;
            let Some(inst) = members[0].waits_at() else {
                continue;
            };
            let counted = sources[0].len() > 1 + usize::from(inst.has("red"));
            let needed = if counted {
                sources[0][1] / WARP as u64
            } else {
                live_warps
            };
            if warps.len() as u64 + *arrived < needed {
                continue;
            }
            let votes = sources
                .iter()
                .filter(|own| own.last().is_some_and(|vote| vote & 1 != 0))
                .count();
            let result = match inst.modifiers().find(|name| matches!(*name, "and" | "or")) {
                Some("and") => (votes == members.len()).into(),
                Some(_) => (votes != 0).into(),
                None => votes as u64,
            };
            members
                .iter_mut()
                .try_for_each(|thread| thread.resume([result, 0]))?;
            members.iter_mut().for_each(|thread| thread.phase += 1);
            *arrived = 0;
            progress = true;
        }
        Ok(progress)
    }
}

/// The results of a warp-wide instruction for one lane.
fn exchange(
    inst: &Instruction<'_>,
    members: u64,
    lane: usize,
    sources: &[Vec<u64>],
) -> Result<[u64; 2]> {
    let own = &sources[lane];
    let those = |test: &dyn Fn(u64) -> bool| {
        mask_of(lanes(members).filter(|&other| test(sources[other][0])))
    };
    let mode = inst
        .modifiers()
        .find(|name| *name != "sync")
        .unwrap_or_default();
    Ok(match (inst.opcode, mode) {
        ("bar", _) => [0; 2],
        ("activemask", _) => [members, 0],
        ("elect", _) => [
            members.trailing_zeros().into(),
            (lanes(members).next() == Some(lane)).into(),
        ],
        ("vote", _) => {
            let ballot = those(&|vote| vote & 1 != 0);
            match mode {
                "all" => [(ballot == members).into(), 0],
                "any" => [(ballot != 0).into(), 0],
                "uni" => [(ballot == 0 || ballot == members).into(), 0],
                _ => [ballot, 0],
            }
        }
        ("match", "any") => [those(&|value| value == own[0]), 0],
        ("match", _) if those(&|value| value == own[0]) == members => [members, 1],
        ("match", _) => [0; 2],
        ("redux", _) => {
            let Some(join) = alu::atomic(inst) else {
                return fail("unknown reduction");
            };
            let values = lanes(members).map(|other| sources[other][0]);
            [
                values
                    .reduce(|sum, value| join([sum, value, 0, 0]))
                    .unwrap_or(0),
                0,
            ]
        }
        ("shfl", _) if own.len() == 4 => {
            let [step, clamp, segment] =
                [own[1], own[2], own[2] >> 8].map(|field| usize::from(field.to_le_bytes()[0] & 31));
            let limit = lane & segment | clamp & !segment;
            let from = match mode {
                "up" => lane.checked_sub(step).filter(|&from| from >= limit),
                "down" => Some(lane + step).filter(|&from| from <= limit),
                "bfly" => Some(lane ^ step).filter(|&from| from <= limit),
                _ => Some(lane & segment | step & !segment).filter(|&from| from <= limit),
            };
            [
                sources[from.unwrap_or(lane)].first().copied().unwrap_or(0),
                from.is_some().into(),
            ]
        }
        _ => return fail("unknown to the interpreter"),
    })
}
