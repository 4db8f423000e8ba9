//! The text of one function as it is written: lines, fresh names, and copies of values.

use std::fmt::{Arguments, Write};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::Analysis;
use crate::flow::{BlockId, Definition, Value, ValueId};
use crate::ir::{Names, RegId, TypeKind};

/// Appends one formatted line to a [`Code`].
macro_rules! emit {
    ($code:expr, $($format:tt)*) => {
        $code.line(format_args!($($format)*))
    };
}

pub(super) use emit;

/// The type and name stem of each class of scratch registers.
const CLASSES: [(&str, &str); 4] = [
    (".pred", "%gs_p"),
    (".b32", "%gs_r"),
    (".b64", "%gs_d"),
    (".b16", "%gs_h"),
];

/// A function's instructions so far.
#[derive(Debug)]
pub(super) struct Code<'c, 'm, 'a> {
    analysis: &'c Analysis<'m, 'a>,
    /// The lines being written.
    pub text: String,
    scratch: [u32; CLASSES.len()],
    labels: u32,
    /// Where in `text` each value has just been defined.
    definitions: Vec<(usize, ValueId)>,
    /// How many values each register takes besides the one on entry.
    values: Vec<u32>,
    /// What registers are known to hold at this point of the block.
    current: FxHashMap<RegId, ValueId>,
    kept: FxHashSet<ValueId>,
    /// Values that are computed straight into their copy.
    computed: FxHashSet<ValueId>,
}

impl<'c, 'm, 'a> Code<'c, 'm, 'a> {
    pub fn new(analysis: &'c Analysis<'m, 'a>) -> Self {
        let mut values = vec![0; analysis.body.registers.len()];
        for value in &analysis.flow.ssa.values[values.len()..] {
            values[value.register.index()] += 1;
        }
        Self {
            analysis,
            text: String::new(),
            scratch: [0; CLASSES.len()],
            labels: 0,
            definitions: Vec::new(),
            values,
            current: FxHashMap::default(),
            kept: FxHashSet::default(),
            computed: FxHashSet::default(),
        }
    }

    /// Begins a block, whose registers hold the earlier values that it reads.
    pub fn begin(&mut self, block: BlockId) {
        let flow = &self.analysis.flow;
        let read = flow.cfg[block]
            .instructions()
            .flat_map(|inst| flow.ssa.reads(inst))
            .copied();
        let earlier = read.filter(|&value| flow.block_of_value(value) != block);
        self.current = earlier
            .map(|value| (flow.ssa[value].register, value))
            .collect();
    }

    pub fn line(&mut self, line: Arguments<'_>) {
        let _ = writeln!(self.text, "\t{line}");
    }

    pub fn place(&mut self, label: &str) {
        let _ = writeln!(self.text, "{label}:");
    }

    /// A new label.
    pub fn label(&mut self, stem: &str) -> String {
        self.labels += 1;
        format!("$gs_{stem}{}", self.labels)
    }

    /// A new register of 16, 32 or 64 bits.
    pub fn register(&mut self, bits: u32) -> String {
        self.scratch_register(match bits {
            64 => 2,
            16 => 3,
            _ => 1,
        })
    }

    /// A new predicate.
    pub fn predicate(&mut self) -> String {
        self.scratch_register(0)
    }

    fn scratch_register(&mut self, class: usize) -> String {
        self.scratch[class] += 1;
        format!("{}{}", CLASSES[class].1, self.scratch[class] - 1)
    }

    /// Writes `mnemonic result, operands;` for a new result register, and gives that.
    pub fn compute(&mut self, bits: u32, mnemonic: &str, operands: Arguments<'_>) -> String {
        let result = self.register(bits);
        emit!(self, "{mnemonic} {result}, {operands};");
        result
    }

    /// Notes that these values are in their registers from here on.
    pub fn defined(&mut self, values: impl IntoIterator<Item = ValueId>) {
        let at = self.text.len();
        for value in values {
            self.definitions.push((at, value));
            self.current
                .insert(self.analysis.flow.ssa[value].register, value);
        }
    }

    /// A register that holds `value` here, where its definition dominates: its own, or a copy if
    /// the program may have reused that.
    pub fn value(&mut self, value: ValueId) -> String {
        let Value {
            register,
            definition,
        } = &self.analysis.flow.ssa[value];
        let sole =
            self.values[register.index()] == u32::from(!matches!(definition, Definition::Entry));
        if !self.computed.contains(&value) && (sole || self.current.get(register) == Some(&value)) {
            return Names::new(self.analysis.body).register(*register);
        }
        self.kept.insert(value);
        copy_name(value)
    }

    /// The register of [`Code::value`], for a value whose own instruction is not written in place.
    pub fn computed(&mut self, value: ValueId) -> String {
        self.computed.insert(value);
        self.value(value)
    }

    /// Appends the declarations, and then the lines with the copies in place.
    pub fn finish(self, out: &mut String) {
        let analysis = self.analysis;
        for ((ty, stem), count) in CLASSES
            .into_iter()
            .zip(self.scratch)
            .filter(|&(_, count)| count > 0)
        {
            let _ = writeln!(out, "\t.reg {ty} {stem}<{count}>;");
        }
        let mut kept: Vec<_> = self.kept.iter().copied().collect();
        kept.sort_unstable();
        for value in kept {
            let _ = writeln!(
                out,
                "\t.reg .{} {};",
                move_type(analysis, value),
                copy_name(value)
            );
        }
        let names = Names::new(analysis.body);
        let mut done = 0;
        for &(at, value) in &self.definitions {
            if self.kept.contains(&value) && !self.computed.contains(&value) {
                out.push_str(&self.text[std::mem::replace(&mut done, at)..at]);
                let register = names.register(analysis.flow.ssa[value].register);
                let _ = writeln!(
                    out,
                    "\tmov.{} {}, {register};",
                    move_type(analysis, value),
                    copy_name(value)
                );
            }
        }
        out.push_str(&self.text[done..]);
    }
}

fn copy_name(value: ValueId) -> String {
    format!("%gs_v{}", value.0)
}

/// The type, without its dot, of a `mov` that copies a value.
pub(super) fn move_type(analysis: &Analysis<'_, '_>, value: ValueId) -> String {
    let ty = analysis.body[analysis.flow.ssa[value].register].ty;
    if ty.kind == TypeKind::Predicate {
        "pred".to_owned()
    } else {
        format!("b{}", ty.bits)
    }
}
