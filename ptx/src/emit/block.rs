//! Writes one block: its own statements, with waves of checks in between.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Writer;
use super::code::{emit, move_type};
use super::cold::Lost;
use super::unwritten::Begun;
use crate::flow::{BlockId, Cfg, ValueId};
use crate::ir::{InstId, Instruction, Operand, Statement};
use crate::plan::{Placement, Products, Segment, Watch, batch_ends, schedule};

/// What becomes of the instructions of one block.
#[derive(Default)]
struct Fates {
    /// Written in a wave.
    moved: FxHashSet<InstId>,
    lost: Lost,
    /// Products that are written where they are used, and the cut after which they last were.
    sunk: FxHashMap<InstId, Option<usize>>,
    /// Products that get a rounding modifier, sorted.
    pinned: Vec<InstId>,
    /// The instructions before which a branch may be inserted, sorted.
    cuts: Vec<InstId>,
}

impl Writer<'_, '_, '_> {
    pub(super) fn block(&mut self, block: BlockId) {
        let analysis = self.analysis;
        let range = &analysis.flow.cfg[block];
        self.block = block;
        self.fetched.clear();
        self.code.begin(block);
        if block == Cfg::ENTRY {
            self.code
                .defined((0..analysis.body.registers.len()).map(ValueId::new));
            self.forget_bounds();
            self.leave_block();
        }
        let segments = schedule(analysis, block, &|access| self.check(access), &|inst| {
            self.halts(inst)
        });
        let batch_ends = batch_ends(analysis, block, &self.subject.watches);
        let mut fates = self.fates(&segments, &batch_ends);
        let mut segments = segments.iter().peekable();
        let mut statements = &self.outline.blocks[block.index()][..];
        if self.copy.is_some() {
            statements = self.enter_copy(statements);
        }
        for statement in statements {
            let &Statement::Instruction(inst) = statement else {
                self.directive(statement);
                continue;
            };
            if inst.index() == range.range.start {
                self.enter_block();
            }
            if batch_ends.binary_search(&inst).is_ok() {
                self.end_batch(inst.index());
            }
            if let Some(segment) = segments.next_if(|segment| segment.start == inst) {
                self.segment(segment, &mut fates.lost);
            }
            let jumps = analysis.body[inst].is_terminator();
            if jumps {
                self.leave_block();
            }
            if fates.pinned.binary_search(&inst).is_ok() {
                emit!(
                    self.code,
                    "{}",
                    self.names
                        .instruction(&analysis.body[inst])
                        .replacen("mul", "mul.rn", 1)
                );
                self.code.defined(analysis.flow.ssa.results(inst));
            } else if !fates.moved.contains(&inst) && !fates.sunk.contains_key(&inst) {
                self.raise_products(inst, &mut fates);
                self.instruction(inst, fates.lost.get(&inst).map(String::as_str));
            }
            if !jumps && range.last() == Some(inst) {
                self.end_batch(range.range.end);
                self.leave_block();
            }
        }
    }

    fn fates(&self, segments: &[Segment], batch_ends: &[InstId]) -> Fates {
        let mut fates = Fates {
            cuts: batch_ends.to_vec(),
            ..Fates::default()
        };
        for segment in segments {
            fates.cuts.push(segment.start);
            for wave in &segment.waves {
                fates.moved.extend(&wave.slice);
                for &(inst, placement) in &wave.checked {
                    match placement {
                        Placement::Moved | Placement::Ahead => drop(fates.moved.insert(inst)),
                        Placement::Predicated => fates.cuts.push(inst),
                        Placement::Halting | Placement::Fatal => {}
                    }
                }
            }
        }
        let gains_load = |inst: InstId| {
            Watch::needs_load(&self.analysis.body[inst]) && self.subject.watches.contains_key(&inst)
        };
        let others = self.analysis.flow.cfg[self.block]
            .instructions()
            .filter(|&inst| self.merge_at(inst).is_some() || gains_load(inst));
        fates.cuts.extend(others);
        fates.cuts.sort_unstable();
        let Products { sunk, pinned } =
            Products::new(self.analysis, self.block, &fates.cuts, |inst| {
                fates.moved.contains(&inst)
            });
        fates.sunk = sunk.into_iter().map(|inst| (inst, None)).collect();
        fates.pinned = pinned;
        fates
    }

    pub(super) fn directive(&mut self, statement: &Statement<'_>) {
        match *statement {
            Statement::Label(_) if self.copy.is_some_and(|copy| copy.is_checked) => {}
            Statement::Label(label) => self
                .code
                .text
                .extend([&self.names.label_statement(label), "\n"]),
            Statement::Location(location) => {
                emit!(self.code, "{}", self.analysis.body[location].text)
            }
            Statement::Variables(text, _) | Statement::Directive(text) => {
                emit!(self.code, "{text}")
            }
            Statement::Open => {
                emit!(self.code, "{{");
                self.cold.push(String::new());
            }
            Statement::Close => {
                self.flush_cold();
                emit!(self.code, "}}");
            }
            Statement::Instruction(_) | Statement::Registers(_) => {}
        }
    }

    fn segment(&mut self, segment: &Segment, lost: &mut Lost) {
        for wave in &segment.waves {
            for &inst in &wave.slice {
                self.instruction(inst, None);
            }
            if !wave.checked.is_empty() {
                let moved = (wave.checked.iter())
                    .filter(|(_, how)| matches!(how, Placement::Moved | Placement::Ahead));
                let watched: Vec<_> = moved
                    .filter_map(|&(inst, _)| Some((inst, self.begin_watch(inst, None)?)))
                    .collect();
                self.wave(&wave.checked, lost);
                // A load that was left out gives zeros.
                for (inst, begun) in watched {
                    self.end_watch(inst, begun);
                }
            }
        }
        // After a branch, ptxas wants another fence before the next product.
        if self.analysis.body[segment.start].has("mma_async") {
            emit!(self.code, "wgmma.fence.sync.aligned;");
        }
    }

    /// Writes an instruction of the program. It does not run if the predicate `lost` is set.
    fn instruction(&mut self, inst: InstId, lost: Option<&str>) {
        let own = &self.analysis.body[inst];
        let watched = self.begin_watch(inst, lost);
        let mnemonic;
        let instruction = match watched.as_ref().map(Begun::old_operand) {
            Some(Some(old)) => {
                let sources = &own.operands[usize::from(own.opcode == "atom")..];
                let operands = [&[old], sources].concat();
                mnemonic = own.mnemonic.replacen(own.opcode, "atom", 1);
                &Instruction {
                    mnemonic: &mnemonic,
                    opcode: "atom",
                    operands,
                    ..*own
                }
            }
            None if self.is_reduction(inst) => {
                mnemonic = own.mnemonic.replacen("atom", "red", 1);
                &Instruction {
                    mnemonic: &mnemonic,
                    opcode: "red",
                    operands: own.operands[1..].to_vec(),
                    ..*own
                }
            }
            _ => own,
        };
        match lost {
            Some(lost) => self.suppressible(instruction, lost),
            None if instruction.opcode == "call" => self.call(inst),
            None => {
                let text = self
                    .branch_in_copy(inst)
                    .or_else(|| self.ending(inst))
                    .unwrap_or_else(|| self.names.instruction(instruction));
                emit!(self.code, "{text}");
            }
        }
        self.code.defined(self.analysis.flow.ssa.results(inst));
        if let Some(begun) = watched {
            self.end_watch(inst, begun);
        }
        self.follow_choice(inst);
    }

    /// Whether it is an atomic whose result is unused, of which ptxas would have made a `red`.
    /// It no longer does once the library's fences are within reach.
    fn is_reduction(&self, inst: InstId) -> bool {
        let instruction = &self.analysis.body[inst];
        let needs_result = ["cas", "exch", "acquire", "acq_rel"];
        instruction.opcode == "atom"
            && !self.is_fenced
            && instruction.operands.len() > 2
            && !needs_result
                .iter()
                .any(|modifier| instruction.has(modifier))
            && !self.analysis.uses_results(inst)
    }

    fn call(&mut self, inst: InstId) {
        let instruction = &self.analysis.body[inst];
        if let Some((result, argument)) = self.analysis.heap_call(inst) {
            if let Some(guard) = instruction.guard {
                self.code
                    .text
                    .push_str(&format!("\t@{}", self.names.guard(guard)));
            }
            let result = result.map(|result| self.names.operand(result));
            let site = self.subject.frees.get(&inst).copied().unwrap_or(0);
            return self.library.heap_call(
                &mut self.code.text,
                result.as_deref(),
                &self.names.operand(argument),
                site,
            );
        }
        let mut hidden = self.hidden_arguments(inst);
        let recorder =
            (self.analysis.assertion(inst)).map(|own| self.library.assertion_recorder(own));
        let mut instruction: Instruction<'_> = instruction.clone();
        if let Some(recorder) = &recorder {
            let target = instruction.operands.len() - 2;
            instruction.operands[target] = Operand::Special(recorder);
            hidden.push(self.launch_number.clone());
        }
        if let Some(Operand::List(arguments)) = instruction.operands.last_mut() {
            arguments.extend(hidden.iter().map(|name| Operand::Special(name)));
        }
        emit!(self.code, "{}", self.names.instruction(&instruction));
    }

    /// Computes the sunk products that `user` reads, on its side of every branch.
    fn raise_products(&mut self, user: InstId, fates: &mut Fates) {
        let ssa = &self.analysis.flow.ssa;
        let cut = fates.cuts.partition_point(|&cut| cut <= user);
        for &value in ssa.reads(user) {
            if self.raise(value, cut, fates) {
                let (register, copy) = (
                    self.names.register(ssa[value].register),
                    self.code.value(value),
                );
                emit!(
                    self.code,
                    "mov.{} {register}, {copy};",
                    move_type(self.analysis, value)
                );
                self.code.defined([value]);
            }
        }
    }

    /// Computes `value` into its copy if it is sunk, and says whether it is.
    fn raise(&mut self, value: ValueId, cut: usize, fates: &mut Fates) -> bool {
        let ssa = &self.analysis.flow.ssa;
        let Some((inst, written)) = ssa
            .defining(value)
            .and_then(|inst| Some((inst, fates.sunk.get_mut(&inst)?)))
        else {
            return false;
        };
        if written.replace(cut) != Some(cut) {
            let instruction = &self.analysis.body[inst];
            let mut operands = vec![self.code.computed(value)];
            for operand in &instruction.operands[1..] {
                operands.push(match ssa.operand(inst, operand) {
                    Some(input) => {
                        self.raise(input, cut, fates);
                        self.code.value(input)
                    }
                    None => self.names.operand(operand),
                });
            }
            emit!(
                self.code,
                "{} {};",
                instruction.mnemonic,
                operands.join(", ")
            );
        }
        true
    }
}
