//! Writes one block: its own statements, with waves of checks in between.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Writer;
use super::code::{emit, move_type};
use super::cold::Lost;
use crate::flow::{BlockId, Cfg, ValueId};
use crate::ir::{InstId, Instruction, Operand, Statement};
use crate::plan::{Placement, Products, Segment, schedule};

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
        let mut fates = self.fates(&segments);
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
                self.leave_block();
            }
        }
    }

    fn fates(&self, segments: &[Segment]) -> Fates {
        let mut fates = Fates::default();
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
        let merges = self.analysis.flow.cfg[self.block]
            .instructions()
            .filter(|&inst| self.merge_at(inst).is_some());
        fates.cuts.extend(merges);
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
                self.wave(&wave.checked, lost);
            }
        }
        // After a branch, ptxas wants another fence before the next product.
        if self.analysis.body[segment.start].has("mma_async") {
            emit!(self.code, "wgmma.fence.sync.aligned;");
        }
    }

    /// Writes an instruction of the program. It does not run if the predicate `lost` is set.
    fn instruction(&mut self, inst: InstId, lost: Option<&str>) {
        let reduction = self.as_reduction(inst);
        let instruction = reduction.as_ref().map(|mnemonic| {
            let atomic = &self.analysis.body[inst];
            Cow::Owned(Instruction {
                mnemonic,
                opcode: "red",
                operands: atomic.operands[1..].to_vec(),
                ..*atomic
            })
        });
        let instruction = &*instruction.unwrap_or(Cow::Borrowed(&self.analysis.body[inst]));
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
        self.follow_choice(inst);
    }

    /// The mnemonic of the `red` that ptxas would have made of an atomic whose result is unused.
    /// It no longer does once the library's fences are within reach.
    fn as_reduction(&self, inst: InstId) -> Option<String> {
        let (instruction, ssa) = (&self.analysis.body[inst], &self.analysis.flow.ssa);
        let rest = instruction
            .mnemonic
            .strip_prefix("atom.")
            .filter(|_| !self.is_fenced)?;
        let unused = ssa
            .results(inst)
            .all(|value| ssa.users(value).is_empty() && ssa.merged_into(value).is_empty());
        let exists = !["cas", "exch", "acquire", "acq_rel"]
            .iter()
            .any(|modifier| instruction.has(modifier));
        (unused && exists && instruction.operands.len() > 2).then(|| format!("red.{rest}"))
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
