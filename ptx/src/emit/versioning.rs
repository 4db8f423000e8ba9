//! Writes a loop twice: in place without the checks that a test covers, and at the end with them.

use rustc_hash::FxHashMap;

use super::Writer;
use super::bounds::address_bits;
use super::code::emit;
use super::conjunction::Conjunction;
use super::operands::compared_space;
use crate::flow::BlockId;
use crate::ir::{InstId, LabelKind, Operand, Statement, TypeKind};
use crate::range::{Agreement, Function, Gate, Hoist, Input, Program, Stretch};

/// One of the two copies of a loop.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoopCopy<'w> {
    hoist: &'w Hoist,
    pub is_checked: bool,
}

/// The label of a block in the checked copy of its loop, or in the other.
fn label(block: BlockId, is_checked: bool) -> String {
    format!(
        "$gs_{}{}",
        if is_checked { "checked" } else { "tested" },
        block.0
    )
}

/// The label of the place that a block of a loop falls through to.
fn label_after(block: BlockId) -> String {
    format!("$gs_after{}", block.0)
}

impl<'w> Writer<'w, '_, '_> {
    /// Writes all blocks. `remaining` says which accesses keep their check once a test has passed.
    pub(super) fn blocks(&mut self, hoists: &'w [Hoist], remaining: &'w [bool]) {
        let flow = &self.analysis.flow;
        let blocks_of = |hoist: &'w Hoist| {
            flow.loops[hoist.id]
                .blocks
                .iter()
                .map(move |&block| (block, hoist))
        };
        let hoist_of: FxHashMap<_, _> = hoists.iter().flat_map(blocks_of).collect();
        let all = std::mem::replace(&mut self.checked, remaining);
        for block in (0..flow.cfg.blocks.len()).map(BlockId::new) {
            self.copy = hoist_of.get(&block).map(|&hoist| LoopCopy {
                hoist,
                is_checked: false,
            });
            self.block(block);
            if self.copy.is_some() {
                self.fall_through(block);
                self.code.place(&label_after(block));
            }
        }
        if hoists.is_empty() {
            return;
        }
        self.checked = all;
        let past = self.code.label("past");
        emit!(self.code, "bra.uni {past};");
        for (block, hoist) in hoists.iter().flat_map(blocks_of) {
            self.copy = Some(LoopCopy {
                hoist,
                is_checked: true,
            });
            self.block(block);
            self.fall_through(block);
        }
        self.copy = None;
        self.code.place(&past);
    }

    /// Writes the labels that the current block starts with, and gives its other `statements`.
    pub(super) fn enter_copy<'s, 'a>(
        &mut self,
        statements: &'s [Statement<'a>],
    ) -> &'s [Statement<'a>] {
        let Some(LoopCopy { hoist, is_checked }) = self.copy else {
            return statements;
        };
        let start = statements
            .iter()
            .take_while(|statement| !matches!(statement, Statement::Instruction(_)))
            .count();
        let last_label = statements[..start]
            .iter()
            .rposition(|statement| matches!(statement, Statement::Label(_)));
        let (labels, rest) = statements.split_at(last_label.map_or(0, |last| last + 1));
        labels
            .iter()
            .for_each(|statement| self.directive(statement));
        if !is_checked && self.block == self.analysis.flow.loops[hoist.id].header {
            if let Some(gate) = &hoist.gate {
                let pays = self.test_gate(gate);
                emit!(self.code, "@!{pays} bra {};", label(self.block, true));
            }
            let ok = self.test_loop(hoist);
            emit!(self.code, "@!{ok} bra {};", label(self.block, true));
        }
        self.code.place(&label(self.block, is_checked));
        rest
    }

    /// The label of `block` in the copy being written, if it is part of that.
    fn label_in_copy(&self, block: BlockId) -> Option<String> {
        let copy = self
            .copy
            .filter(|copy| self.analysis.flow.loops[copy.hoist.id].contains(block))?;
        Some(label(block, copy.is_checked))
    }

    /// A branch that stays inside a copied loop, as it must be written there.
    pub(super) fn branch_in_copy(&self, inst: InstId) -> Option<String> {
        let (body, instruction) = (self.analysis.body, &self.analysis.body[inst]);
        let ("bra", &[Operand::Label(target)]) = (instruction.opcode, &instruction.operands[..])
        else {
            return None;
        };
        let LabelKind::Code(target) = body[target].kind else {
            return None;
        };
        let target = self.label_in_copy(self.analysis.flow.cfg.block_of(target))?;
        let guard = instruction
            .guard
            .map(|guard| format!("@{} ", self.names.guard(guard)));
        Some(format!(
            "{}{} {target};",
            guard.unwrap_or_default(),
            instruction.mnemonic
        ))
    }

    fn fall_through(&mut self, block: BlockId) {
        let last = self.analysis.flow.cfg[block]
            .last()
            .map(|last| &self.analysis.body[last]);
        if last.is_some_and(|last| last.is_terminator() && last.guard.is_none()) {
            return;
        }
        let Some(LoopCopy { hoist, is_checked }) = self.copy else {
            return;
        };
        let (the_loop, next) = (&self.analysis.flow.loops[hoist.id], BlockId(block.0 + 1));
        if is_checked && !the_loop.contains(next) {
            emit!(self.code, "bra.uni {};", label_after(block));
        } else if !is_checked && next == the_loop.header {
            emit!(self.code, "bra.uni {};", label(next, false));
        }
    }

    /// Writes a program, and gives its outputs.
    fn run(&mut self, program: &Program<Input>) -> Vec<String> {
        let mut slots: Vec<_> = program.constants.iter().map(i64::to_string).collect();
        for &input in &program.inputs {
            slots.push(self.input(input));
        }
        for &(function, arguments) in &program.steps {
            let result = self.step(function, arguments.map(|slot| &*slots[usize::from(slot)]));
            slots.push(result);
        }
        let output = |&slot: &u16| {
            self.code
                .compute(64, "mov.b64", format_args!("{}", slots[usize::from(slot)]))
        };
        program.outputs.iter().map(output).collect()
    }

    /// Gives a predicate that is true if the test pays for any thread of the warp. Threads that ran
    /// different copies would have to take turns.
    fn test_gate(&mut self, gate: &Gate) -> String {
        let left = self.run(&gate.program).concat();
        let pays = self.code.predicate();
        if gate.is_narrow {
            let low = self.code.compute(32, "cvt.u32.u64", format_args!("{left}"));
            emit!(self.code, "setp.ge.s32 {pays}, {low}, 0;");
        } else {
            emit!(self.code, "setp.ge.s64 {pays}, {left}, 0;");
        }
        self.vote_among_active("any", &pays);
        pays
    }

    fn vote_among_active(&mut self, mode: &str, predicate: &str) {
        let active = self.code.register(32);
        emit!(self.code, "activemask.b32 {active};");
        emit!(
            self.code,
            "vote.sync.{mode}.pred {predicate}, {predicate}, {active};"
        );
    }

    /// Gives a predicate that is true only if every access that `hoist` covers is legal.
    fn test_loop(&mut self, hoist: &Hoist) -> String {
        let outputs = self.run(&hoist.program);
        let outputs: Vec<_> = outputs.iter().map(String::as_str).collect();
        let ok = self.all_natural(&outputs[hoist.conditions.clone()]);
        for stretch in &hoist.stretches {
            let inside = self.test_stretch(stretch, &outputs);
            emit!(
                self.code,
                "setp.lt.or.s64 {inside}, {}, 0, {inside};",
                outputs[stretch.live]
            );
            emit!(self.code, "and.pred {ok}, {ok}, {inside};");
        }
        match hoist.agreement {
            Agreement::Thread => {}
            Agreement::Active => self.vote_among_active("all", &ok),
            Agreement::Warp => emit!(self.code, "vote.sync.all.pred {ok}, {ok}, -1;"),
            Agreement::Block(barrier) => {
                emit!(self.code, "bar.red.and.pred {ok}, {barrier}, {ok};")
            }
        }
        ok
    }

    fn all_natural(&mut self, values: &[&str]) -> String {
        let ok = self.code.predicate();
        let signs = values.iter().fold("0".to_owned(), |signs, value| {
            self.code
                .compute(64, "or.b64", format_args!("{value}, {signs}"))
        });
        let high = self
            .code
            .compute(64, "shr.u64", format_args!("{signs}, 32"));
        let high = self.code.compute(32, "cvt.u32.u64", format_args!("{high}"));
        emit!(self.code, "setp.ge.s32 {ok}, {high}, 0;");
        ok
    }

    fn test_stretch(&mut self, stretch: &Stretch, outputs: &[&str]) -> String {
        let ok = self.all_natural(&outputs[stretch.conditions.clone()]);
        let Some(check) = self.subject.treatments[stretch.access.index()].check() else {
            emit!(self.code, "mov.pred {ok}, 0;");
            return ok;
        };
        let space = compared_space(&self.analysis.accesses[stretch.access], check.root);
        self.refresh(check.root);
        let (bounds, bits) = (self.bounds(check.root, space), address_bits(space));
        let mut inside = Conjunction::new(&mut self.code);
        for edge in stretch.edges {
            let mut address = outputs[edge].to_owned();
            if bits == 32 {
                address = self
                    .code
                    .compute(32, "cvt.u32.u64", format_args!("{address}"));
            }
            inside.within(&mut self.code, (check.root, bits), &address, "1", &bounds);
        }
        let inside = inside.finish(&mut self.code);
        emit!(self.code, "and.pred {ok}, {ok}, {inside};");
        ok
    }

    /// Reads an input of a test as a signed 64-bit number.
    fn input(&mut self, input: Input) -> String {
        let body = self.analysis.body;
        let (name, ty) = match input {
            Input::Register(register) => (self.names.register(register), body[register].ty),
            Input::Repeat(inst, register) => {
                let (ty, source) = (
                    body[register].ty,
                    self.names.operand(&body[inst].operands[1]),
                );
                (
                    self.code
                        .compute(ty.bits, body[inst].mnemonic, format_args!("{source}")),
                    ty,
                )
            }
        };
        match ty.bits {
            _ if ty.kind == TypeKind::Predicate => {
                self.code
                    .compute(64, "selp.b64", format_args!("1, 0, {name}"))
            }
            64 => name,
            bits => self
                .code
                .compute(64, &format!("cvt.s64.s{bits}"), format_args!("{name}")),
        }
    }

    fn step(&mut self, function: Function, [a, b, c]: [&str; 3]) -> String {
        let code = &mut self.code;
        let mut compute = |bits, mnemonic, operands: &[&str]| {
            code.compute(bits, mnemonic, format_args!("{}", operands.join(", ")))
        };
        match function {
            Function::MulAdd if b == "1" => compute(64, "add.s64", &[a, c]),
            Function::MulAdd if b == "-1" => compute(64, "sub.s64", &[c, a]),
            Function::MulAdd => compute(64, "mad.lo.s64", &[a, b, c]),
            Function::Min => compute(64, "min.s64", &[a, b]),
            Function::And => compute(64, "and.b64", &[a, b]),
            Function::Div => match b.parse::<u64>() {
                Ok(power) if power.is_power_of_two() => {
                    compute(64, "shr.s64", &[a, &power.ilog2().to_string()])
                }
                _ => {
                    // Complementing a negative dividend, and then the quotient, rounds down.
                    let sign = compute(64, "shr.s64", &[a, "63"]);
                    let wide = [
                        compute(64, "xor.b64", &[a, &sign]),
                        compute(64, "max.s64", &[b, "1"]),
                    ];
                    let [dividend, divisor] = wide.map(|wide| compute(32, "cvt.u32.u64", &[&wide]));
                    let quotient = compute(32, "div.u32", &[&dividend, &divisor]);
                    let quotient = compute(64, "cvt.u64.u32", &[&quotient]);
                    compute(64, "xor.b64", &[&quotient, &sign])
                }
            },
            Function::When => {
                let natural = self.all_natural(&[a]);
                self.code
                    .compute(64, "selp.b64", format_args!("{b}, {c}, {natural}"))
            }
            Function::Power => {
                let positive = compute(64, "max.s64", &[a, "0"]);
                let exponent = compute(64, "min.s64", &[&positive, "62"]);
                let exponent = compute(32, "cvt.u32.u64", &[&exponent]);
                compute(64, "shl.b64", &["1", &exponent])
            }
            Function::Fill => {
                let positive = compute(64, "max.s64", &[a, "0"]);
                let zeros = compute(32, "clz.b64", &[&positive]);
                compute(64, "shr.u64", &["-1", &zeros])
            }
        }
    }
}
