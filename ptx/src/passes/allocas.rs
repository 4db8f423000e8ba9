//! Works round two faults of ptxas 13.0 in device functions that use `alloca`. Both need registers
//! to be short, which checks make them.
//!
//! It takes a saved stack pointer for a value that it can read again later, so the stack is never
//! given back. The standard calling convention mends that, as it returns by a frame pointer.
//!
//! But an argument or a caller's convergence barrier that is spilled is then stored through the
//! frame pointer before that is set. So the function's code moves behind a wrapper, and is left
//! with neither: the wrapper keeps the barriers, and passes the arguments in memory.

use std::fmt::Write;

use super::{Result, in_local_memory};
use crate::Options;
use crate::device::frames::has_alloca;
use crate::device::{symbol, template};
use crate::ir::{
    At, Body, Directive, Editor, Edits, FuncId, Function, Module, Names, Operand, StateSpace,
    SymbolKind, Variable,
};
use crate::pipeline::Context;

/// Passes a value through memory, so that ptxas cannot tell where it came from.
const OPAQUE: &str = include_str!("../device/opaque.ptx");
/// The first PTX version in which a function can leave convergence barriers to its caller.
const PRESERVE_VERSION: (u32, u32) = (9, 0);
/// The first target with such barriers. From there on, a later target changes no meaning.
const BARRIERS_SM: u32 = 70;
/// The first target that takes the directive.
const PRESERVE_SM: u32 = 80;
/// The most bytes of arguments and results that a wrapper copies.
const MAX_BLOCK_BYTES: u64 = 1 << 15;

/// Whether it is a device function with an `alloca`.
pub fn has_frame_pointer(function: &Function<'_>) -> bool {
    !function.is_kernel && function.body.as_ref().is_some_and(has_alloca)
}

fn can_preserve(module: &Module<'_>, options: &Options) -> bool {
    module.version.max(options.newest_version) >= PRESERVE_VERSION
        && module.sm() >= BARRIERS_SM
        && module.sm().max(options.device_sm) >= PRESERVE_SM
}

/// Whether a function of the module is beyond the help of a wrapper.
pub fn may_miscompile(module: &Module<'_>, options: &Options) -> bool {
    let mut functions = module.functions.iter().filter(|own| has_frame_pointer(own));
    functions.any(|function| !can_preserve(module, options) || Block::new(function).is_none())
}

/// Hides the result of each `stacksave` in the checked functions from ptxas.
pub fn hide_saved_stack_pointers(context: &mut Context<'_, '_>) -> Result {
    for checked in &context.checked {
        context.editor.edit(checked.id, |_, _, body, edits| {
            let names = Names::declared(body);
            for (inst, own) in body.iter() {
                if let ("stacksave.u64", [saved]) = (own.mnemonic, &own.operands[..]) {
                    let values = [
                        ("guard", &*names.prefix(own)),
                        ("saved", &names.operand(saved)),
                    ];
                    template::expand(edits.at(At::After(inst)), OPAQUE, &[&values]);
                }
            }
        })?;
    }
    Ok(())
}

/// Puts each function with an `alloca` behind a wrapper.
pub fn wrap(context: &mut Context<'_, '_>) -> Result {
    let Context {
        editor, options, ..
    } = context;
    let module = &mut editor.module;
    let ids = module
        .ids()
        .filter(|id| has_frame_pointer(&module.functions[id.index()]));
    let ids: Vec<_> = ids.collect();
    if ids.is_empty() {
        return Ok(());
    }
    let preserves = can_preserve(module, options);
    if preserves {
        module.version = module.version.max(PRESERVE_VERSION);
        if module.sm() < PRESERVE_SM {
            editor.module.target = editor.keep(&format!("sm_{PRESERVE_SM}"));
        }
    }
    let mut names = Vec::new();
    for (number, id) in ids.into_iter().enumerate() {
        let inner = editor.keep(&symbol(options.tag, &format!("inner{number}")));
        names.push(wrap_one(editor, id, inner, preserves)?);
    }
    // Taking a function's address gives it the standard convention.
    let (table, names) = (symbol(options.tag, "allocas"), names.join(", "));
    let end = editor.module.items.len();
    editor.insert(
        end,
        &format!(".global .align 8 .u64 {table}[] = {{{names}}};"),
    )
}

/// Moves the code of the function `id` to one of this `name`, if it can. Gives the name that the code has then.
fn wrap_one<'a>(
    editor: &mut Editor<'a>,
    id: FuncId,
    name: &'a str,
    preserves: bool,
) -> Result<&'a str> {
    let function = &editor.module.functions[id.index()];
    let (Some(block), Some(body)) = (Block::new(function), &function.body) else {
        return Ok(function.name);
    };
    let prototype = Function {
        name,
        params: vec![editor.parameter(".reg .b64 %gs_block")?],
        directives: Vec::from_iter(preserves.then(preserve)),
        ..Function::default()
    };
    let mut signature = prototype.clone();
    let cap = (function.directives.iter()).find(|own| own.name == "local_maxnreg");
    signature.directives.extend(cap.cloned());
    let mut edits = redirect(editor, body);
    *edits.at(At::Start) = block.unpack();
    let inner = editor.build(signature, |builder| edits.apply(body, builder))?;
    let wrapper = editor.build(function.signature(), |builder| {
        builder.quote(&block.wrapper(name))
    })?;
    editor.module.functions[id.index()] = wrapper;
    editor.add_prototype(id, prototype);
    editor.add_function(id, inner);
    Ok(name)
}

/// The caller keeps all the barriers that the standard convention leaves to the callee.
fn preserve() -> Directive<'static> {
    Directive {
        name: "abi_preserve_control",
        values: vec![10],
        text: ".abi_preserve_control 10",
    }
}

/// A function's arguments and results, in its wrapper's frame.
struct Block<'f, 'a> {
    slots: Vec<Slot<'f, 'a>>,
    bytes: u64,
    align: u64,
}

struct Slot<'f, 'a> {
    variable: &'f Variable<'a>,
    kind: SymbolKind,
    offset: u64,
    size: u64,
}

impl<'f, 'a> Block<'f, 'a> {
    /// `None` for the signatures that only hand-written PTX has.
    fn new(function: &'f Function<'a>) -> Option<Self> {
        let params = (0..).map(SymbolKind::Param).zip(&function.params);
        let results = (0..).map(SymbolKind::Return).zip(&function.returns);
        let (mut slots, mut bytes, mut align) = (Vec::new(), 0_u64, 8);
        for (kind, variable) in params.chain(results) {
            let size = variable.size?;
            let is_word = matches!((kind, size), (SymbolKind::Param(_), 4 | 8));
            let offset = bytes.checked_next_multiple_of(variable.align)?;
            (bytes, align) = (offset.checked_add(size)?, align.max(variable.align));
            if bytes > MAX_BLOCK_BYTES || (variable.space == StateSpace::Reg && !is_word) {
                return None;
            }
            slots.push(Slot {
                variable,
                kind,
                offset,
                size,
            });
        }
        Some(Self {
            slots,
            bytes: bytes.max(1),
            align,
        })
    }

    /// The body of the function that keeps the name, and calls `inner`.
    fn wrapper(&self, inner: &str) -> String {
        let (mut before, mut after) = (String::new(), String::new());
        for slot in &self.slots {
            let Variable { name, align, .. } = *slot.variable;
            if slot.variable.space == StateSpace::Reg {
                let (bits, offset) = (8 * slot.size, slot.offset);
                let _ = writeln!(before, "\tst.local.b{bits} [gs_block+{offset}], {name};");
                continue;
            }
            let shift = (align | slot.size | 8).trailing_zeros();
            let (bits, word) = (8 << shift, "%gs_word");
            for at in (0..slot.size).step_by(1 << shift) {
                let param = format!("param.b{bits}");
                let (own, copy) = (format!("[{name}+{at}]"), slot.offset + at);
                let _ = match slot.kind {
                    SymbolKind::Param(_) => writeln!(
                        before,
                        "\tld.{param} {word}, {own};\n\tst.local.b{bits} [gs_block+{copy}], {word};"
                    ),
                    _ => writeln!(
                        after,
                        "\tld.local.b{bits} {word}, [gs_block+{copy}];\n\tst.{param} {own}, {word};"
                    ),
                };
            }
        }
        format!(
            "\n\t.local .align {} .b8 gs_block[{}];\n\t.reg .b64 %gs_word;\n{before}\
             \tmov.u64 %gs_word, gs_block;\n\tcall {inner}, (%gs_word);\n{after}\tret;\n",
            self.align, self.bytes
        )
    }

    /// What starts the inner function. Its one argument ends at once, so it is never spilled.
    fn unpack(&self) -> String {
        let mut text = String::from("\n");
        let values = [("guard", ""), ("saved", "%gs_block")];
        template::expand(&mut text, OPAQUE, &[&values]);
        for slot in &self.slots {
            let (name, bits, offset) = (slot.variable.name, 8 * slot.size, slot.offset);
            let _ = if slot.variable.space == StateSpace::Reg {
                let load = format!("ld.local.b{bits} {name}, [%gs_block+{offset}];");
                writeln!(text, "\t.reg .b{bits} {name};\n\t{load}")
            } else {
                let add = format!("add.s64 {name}, %gs_block, {offset};");
                writeln!(text, "\t.reg .b64 {name};\n\t{add}")
            };
        }
        text
    }
}

/// The names of parameters and results now stand for their places in the block, which is local.
fn redirect<'a>(editor: &Editor<'a>, body: &Body<'a>) -> Edits<'a> {
    let is_own = |operand: &Operand<'_>| match operand {
        Operand::Address(base, _) => !matches!(
            **base,
            Operand::Symbol(symbol, _) if matches!(symbol.kind, SymbolKind::Body(_))
        ),
        _ => false,
    };
    let mut edits = Edits::default();
    for (id, inst) in body.iter() {
        if inst.space() == StateSpace::Param && inst.operands.iter().any(is_own) {
            edits.set(id, in_local_memory(editor, inst));
        }
    }
    edits
}
