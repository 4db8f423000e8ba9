//! Prints a kernel as PTX in the manner of nvcc. Each access has a source line of its own.

mod values;

use std::collections::HashMap;

use super::kernel::*;
use gpusafe_ptx::ir::StateSpace::{self, Generic, Shared};

/// Adds one line of PTX.
macro_rules! emit {
    ($printer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $printer.text += &format!("\t{line}\n");
    }};
}

/// A register and a constant offset.
struct Address {
    register: String,
    offset: i32,
    space: StateSpace,
}

#[derive(Default)]
struct Printer {
    text: String,
    registers: u32,
    labels: u32,
    line: u32,
    /// For each loop around the statement: its label's number, and whether its counter is wide.
    loops: Vec<(u32, bool)>,
    /// Registers that hold the result of an instruction which dominates this place. Compilers
    /// compute a value once, and analyses count on that.
    known: HashMap<String, String>,
}

/// The type of an address in `space`, and the stem of its registers.
fn address_type(space: StateSpace) -> (u32, &'static str) {
    if space == Shared {
        (32, "%r")
    } else {
        (64, "%rd")
    }
}

impl Kernel {
    /// A module with this kernel, named `name`.
    pub fn to_ptx(&self, name: &str) -> String {
        let mut printer = Printer::default();
        printer.prologue();
        printer.statements(&self.body);
        printer.epilogue();
        let Printer {
            text, registers, ..
        } = printer;
        let registers = registers + 1;
        let ([shared0, shared1], local) = (
            SHARED_WORDS.map(|words| 4 * words),
            4 * LOCAL_WORDS.iter().sum::<u32>(),
        );
        let words: Vec<_> = (0..MODULE_WORDS)
            .map(|word| (word * 5 % 13).to_string())
            .collect();
        let words = format!("[{MODULE_WORDS}] = {{{}}}", words.join(", "));
        let declarations = [
            (
                "global_array",
                format!(".global .align 16 .u32 global_array{words};"),
            ),
            (
                "constant_array",
                format!(".const .align 16 .u32 constant_array{words};"),
            ),
            (
                "dynamic",
                ".extern .shared .align 16 .b8 dynamic[];".to_owned(),
            ),
            ("peek", PEEK.to_owned()),
        ];
        let used = declarations.iter().filter(|(name, _)| text.contains(name));
        let declarations: String = used
            .map(|(_, declaration)| format!("{declaration}\n"))
            .collect();
        format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n.file 1 \"{name}.cu\"\n{declarations}\
             .visible .entry {name}(.param .u64 out, .param .u64 a, .param .u64 b, .param .u64 table,\n\
             \t.param .align 8 .b8 pair[16], .param .u32 n0, .param .u32 n1, .param .u32 n2)\n{{\n\
             \t.local .align 16 .b8 __local_depot0[{local}];\n\
             \t.shared .align 16 .b8 shared0[{shared0}];\n\t.shared .align 16 .b8 shared1[{shared1}];\n\
             \t.reg .pred %p<{registers}>;\n\
             \t.reg .b32 %r<{registers}>, %n<4>, %v<{VARIABLES}>, %i<{MAX_LOOPS}>, %hash, %q2;\n\
             \t.reg .b32 %noise, %product, %sum;\n\
             \t.reg .b64 %rd<{registers}>, %w<{MAX_LOOPS}>, %q0, %q1, %q3, %SP, %SPL;\n{text}}}\n"
        )
    }
}

const PEEK: &str = ".func (.param .b32 value) peek(.param .b64 pointer, .param .b32 index)
{
\t.reg .b32 %r<2>;
\t.reg .b64 %rd<3>;
\tld.param.u64 %rd0, [pointer];
\tld.param.u32 %r0, [index];
\tmul.wide.s32 %rd1, %r0, 4;
\tadd.s64 %rd2, %rd0, %rd1;
\t.loc 1 1000 0
\tld.u32 %r1, [%rd2];
\tst.param.b32 [value], %r1;
\tret;
}";

impl Printer {
    fn fresh(&mut self, stem: &str) -> String {
        self.registers += 1;
        format!("{stem}{}", self.registers)
    }

    /// A register with the result of `mnemonic` on `sources`.
    fn compute(&mut self, stem: &str, mnemonic: &str, sources: &str) -> String {
        let key = format!("{mnemonic} {sources}");
        if let Some(register) = self.known.get(&key) {
            return register.clone();
        }
        let register = self.fresh(stem);
        emit!(self, "{mnemonic} {register}, {sources};");
        self.known.insert(key, register.clone());
        register
    }

    /// Forgets what was computed from registers whose names start so, as they are about to change.
    fn forget(&mut self, stems: &[&str]) {
        self.known
            .retain(|key, _| !stems.iter().any(|stem| key.contains(stem)));
    }

    fn locate(&mut self) {
        self.line += 1;
        emit!(self, ".loc 1 {} 0", self.line);
    }

    fn label(&mut self) -> u32 {
        self.labels += 1;
        self.labels
    }

    fn place(&mut self, name: &str, number: u32) {
        self.text += &format!("${name}{number}:\n");
    }

    fn prologue(&mut self) {
        emit!(
            self,
            "mov.u64 %SPL, __local_depot0;\n\tcvta.local.u64 %SP, %SPL;\n\tmov.u32 %hash, 0;"
        );
        emit!(self, "mov.u32 %sum, %tid.x;\n\tmov.u32 %noise, %tid.x;");
        for (index, place) in ["n0", "n1", "n2", "pair+8"].iter().enumerate() {
            emit!(self, "ld.param.u32 %n{index}, [{place}];");
        }
        for variable in 0..VARIABLES {
            emit!(self, "mov.u32 %v{variable}, {variable};");
        }
        // A frame holds only arrays whose address is taken.
        for index in 0..LOCAL_WORDS.len() {
            self.array(Array::Local(index));
        }
        for (variable, (_, array)) in (0..).zip(POINTERS) {
            self.statement(&Statement::Point(variable, Pointer::Array(array)));
        }
    }

    fn epilogue(&mut self) {
        self.hash("%sum");
        let mut rank = "0".to_owned();
        for (index, size) in [
            ("ctaid.y", "nctaid.y"),
            ("ctaid.x", "nctaid.x"),
            ("tid.y", "ntid.y"),
            ("tid.x", "ntid.x"),
        ] {
            let [index, size] =
                [index, size].map(|name| self.compute("%r", "mov.u32", &format!("%{name}")));
            rank = self.compute("%r", "mad.lo.s32", &format!("{rank}, {size}, {index}"));
        }
        let out = self.parameter("out");
        let at = self.compute("%rd", "mad.wide.u32", &format!("{rank}, 4, {out}"));
        self.locate();
        emit!(self, "st.global.u32 [{at}], %hash;");
        self.place("exit", 0);
        emit!(self, "ret;");
    }

    fn parameter(&mut self, name: &str) -> String {
        let generic = self.compute("%rd", "ld.param.u64", &format!("[{name}]"));
        self.compute("%rd", "cvta.to.global.u64", &generic)
    }

    fn statements(&mut self, statements: &[Statement]) {
        statements
            .iter()
            .for_each(|statement| self.statement(statement));
    }

    /// Prints statements that may not run, and so leave nothing known.
    fn branch(&mut self, statements: &[Statement]) {
        let before = self.known.clone();
        self.statements(statements);
        self.known
            .retain(|key, register| before.get(key) == Some(register));
    }

    fn hash(&mut self, register: &str) {
        emit!(self, "mad.lo.s32 %hash, %hash, 31, {register};");
    }

    fn guard(&mut self, condition: Option<&Condition>) -> String {
        condition.map_or(String::new(), |condition| {
            format!("@{} ", self.condition(condition))
        })
    }

    fn load(&mut self, guard: &str, address: &Address, bytes: u32, first: &str) {
        let rest: Vec<_> = (1..bytes / 4).map(|_| self.fresh("%r")).collect();
        for register in rest.iter().filter(|_| !guard.is_empty()) {
            emit!(self, "mov.u32 {register}, 0;");
        }
        let all: Vec<_> = std::iter::once(first)
            .chain(rest.iter().map(String::as_str))
            .collect();
        let (mnemonic, place, value) = access_parts(address, bytes, &all);
        self.locate();
        emit!(self, "{guard}ld{mnemonic} {value}, {place};");
        all.iter().for_each(|register| self.hash(register));
    }

    fn store(&mut self, guard: &str, address: &Address, bytes: u32, value: &str) {
        let value = self.compute("%r", "mov.u32", value);
        let (mnemonic, place, value) =
            access_parts(address, bytes, &vec![&*value; bytes.div_ceil(4) as usize]);
        self.locate();
        emit!(self, "{guard}st{mnemonic} {place}, {value};");
    }

    fn statement(&mut self, statement: &Statement) {
        match statement {
            Statement::Let(variable, number) => {
                let value = self.number(number);
                emit!(self, "mov.u32 %v{variable}, {value};");
                self.forget(&["%v"]);
            }
            Statement::Point(variable, pointer) => {
                let space = POINTERS[*variable as usize].0;
                let value = self.pointer_in(pointer, space);
                emit!(
                    self,
                    "mov.u{} %q{variable}, {value};",
                    address_type(space).0
                );
                self.forget(&["%q"]);
            }
            Statement::Fetch(variable, index) => {
                let (table, index, loaded) = (
                    self.parameter("table"),
                    self.number(index),
                    self.fresh("%rd"),
                );
                let at = self.compute("%rd", "mad.wide.s32", &format!("{index}, 8, {table}"));
                self.locate();
                emit!(
                    self,
                    "ld.global.u64 {loaded}, [{at}];\n\tcvta.to.global.u64 %q{variable}, {loaded};"
                );
                self.forget(&["%q"]);
            }
            Statement::Load(variable, access, condition) => {
                let (guard, address) = (
                    self.guard(condition.as_ref()),
                    self.pointer(&access.pointer),
                );
                self.load(&guard, &address, access.bytes, &format!("%v{variable}"));
                self.forget(&["%v"]);
            }
            Statement::Store(access, number, condition) => {
                let (guard, address, value) = (
                    self.guard(condition.as_ref()),
                    self.pointer(&access.pointer),
                    self.number(number),
                );
                self.store(&guard, &address, access.bytes, &value);
            }
            Statement::Update(access, number) => {
                let (address, old) = (self.pointer(&access.pointer), self.fresh("%r"));
                self.load("", &address, access.bytes, &old);
                let sources = format!("{old}, {}", self.number(number));
                let sum = self.compute("%r", "add.s32", &sources);
                self.store("", &address, access.bytes, &sum);
            }
            Statement::AtomicAdd(pointer, number) => {
                let (address, value, old) =
                    (self.pointer(pointer), self.number(number), self.fresh("%r"));
                self.locate();
                let Address {
                    register,
                    offset,
                    space,
                } = address;
                emit!(
                    self,
                    "atom{}.add.u32 {old}, [{register}+{offset}], {value};",
                    space.modifier()
                );
            }
            Statement::Call(pointer, index) => {
                let (pointer, index, result) = (
                    self.pointer_in(pointer, Generic),
                    self.number(index),
                    self.fresh("%r"),
                );
                emit!(
                    self,
                    "{{\n\t.param .b64 param0;\n\tst.param.b64 [param0], {pointer};"
                );
                emit!(
                    self,
                    ".param .b32 param1;\n\tst.param.b32 [param1], {index};\n\t.param .b32 retval0;"
                );
                emit!(
                    self,
                    "call.uni (retval0), peek, (param0, param1);\n\tld.param.b32 {result}, [retval0];\n\t}}"
                );
                self.hash(&result);
            }
            Statement::If(condition, then, otherwise) => {
                let (holds, label) = (self.condition(condition), self.label());
                emit!(self, "@!{holds} bra $else{label};");
                self.branch(then);
                if !otherwise.is_empty() {
                    emit!(self, "bra.uni $join{label};");
                }
                self.place("else", label);
                if !otherwise.is_empty() {
                    self.branch(otherwise);
                    self.place("join", label);
                }
            }
            Statement::For(repetition) => self.repetition(repetition),
            Statement::Break(condition) | Statement::Continue(condition) => {
                let (holds, label) = (
                    self.condition(condition),
                    self.loops.last().map_or(0, |inner| inner.0),
                );
                let name = if matches!(statement, Statement::Break(_)) {
                    "done"
                } else {
                    "next"
                };
                emit!(self, "@{holds} bra ${name}{label};");
            }
            Statement::Return(condition) => {
                let holds = self.condition(condition);
                emit!(self, "@{holds} bra $exit0;");
            }
            Statement::Multiply(variable) => {
                let factor = self.fresh("%r");
                emit!(
                    self,
                    "mad.lo.s32 %noise, %noise, %noise, %hash;\n\txor.b32 {factor}, %v{variable}, %noise;"
                );
                emit!(self, "mul.f32 %product, %noise, {factor};");
            }
            Statement::Accumulate => emit!(self, "sub.f32 %sum, %sum, %product;"),
            Statement::Barrier => emit!(self, "bar.sync 0;"),
            Statement::Vote(condition) => {
                let (holds, ballot) = (self.condition(condition), self.fresh("%r"));
                emit!(self, "vote.sync.ballot.b32 {ballot}, {holds}, -1;");
                self.hash(&ballot);
            }
        }
    }

    fn repetition(&mut self, repetition: &Loop) {
        let &Loop {
            test,
            wide,
            rotated,
            ..
        } = repetition;
        let (label, depth) = (self.label(), self.loops.len());
        let (bits, stem, counter) = if wide {
            (64, "%rd", format!("%w{depth}"))
        } else {
            (32, "%r", format!("%i{depth}"))
        };
        let parts = [
            (&repetition.start, test.signed),
            (&repetition.limit, test.signed),
            (&repetition.step, true),
        ];
        let [start, limit, step] =
            parts.map(|(number, signed)| match (self.number(number), wide) {
                (value, true) => self.widen(&value, signed),
                (value, false) if value.starts_with("%v") => self.compute(stem, "mov.u32", &value),
                (value, false) => value,
            });
        let jump = |printer: &mut Self, sense: &str, name: &str| {
            let holds = printer.fresh("%p");
            emit!(
                printer,
                "{} {holds}, {counter}, {limit};\n\t@{sense}{holds} bra ${name}{label};",
                setp(test, bits)
            );
        };
        emit!(self, "mov.u{bits} {counter}, {start};");
        self.forget(&["%v", "%q", &counter]);
        if rotated {
            jump(self, "!", "done");
        }
        self.place("top", label);
        if !rotated {
            jump(self, "!", "done");
        }
        self.loops.push((label, wide));
        self.branch(&repetition.body);
        self.loops.pop();
        self.place("next", label);
        let advance = if wide {
            "add.s64"
        } else {
            repetition.advance.0
        };
        emit!(self, "{advance} {counter}, {counter}, {step};");
        if rotated {
            jump(self, "", "top");
        } else {
            emit!(self, "bra.uni $top{label};");
        }
        self.place("done", label);
    }
}

fn setp(test: Comparison, bits: u32) -> String {
    format!(
        "setp.{}.{}{bits}",
        test.name.0,
        if test.signed { 's' } else { 'u' }
    )
}

/// The modifiers, the address operand and the data operand of a load or store.
fn access_parts(address: &Address, bytes: u32, registers: &[&str]) -> (String, String, String) {
    let Address {
        register,
        offset,
        space,
    } = address;
    let (ty, value) = match registers {
        [only] => (format!("u{}", 8 * bytes), (*only).to_owned()),
        _ => (
            format!("v{}.u32", registers.len()),
            format!("{{{}}}", registers.join(", ")),
        ),
    };
    (
        format!("{}.{ty}", space.modifier()),
        format!("[{register}+{offset}]"),
        value,
    )
}
