//! A loaded module: where its variables lie, and how to launch its kernels.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use super::block::Block;
use super::decode::{Decoded, decode};
use super::memory::{Bytes, GARBAGE, SHARED_START, from_generic};
use super::{Error, Gpu, Result, Trace, alu, fail};
use gpusafe_ptx::ir::{self, Body, Function, Module, Operand, StateSpace, TypeKind, Variable};

/// The address of a function. It goes by the name alone, so that a table of functions made for a
/// module serves its instrumented form too.
pub(crate) fn function_address(name: &str) -> u64 {
    0x7d00_0000_0000 | FxBuildHasher.hash_one(name) >> 24
}

/// A launch of a kernel. It starts as one thread without arguments.
#[derive(Clone, Debug)]
pub struct Call {
    /// The kernel's name.
    pub kernel: String,
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub dynamic_shared: u32,
    /// The bytes of each argument. Each is cut to the size of its parameter.
    pub args: Vec<Vec<u8>>,
    /// Instructions that a thread runs before the next has a turn. Small values bring out races.
    pub quantum: u64,
    /// Instructions after which the launch counts as hung.
    pub fuel: u64,
}

impl Call {
    /// A launch of `blocks` blocks of `threads` threads, with scalar arguments.
    pub fn new(kernel: &str, blocks: u32, threads: u32, args: &[u64]) -> Self {
        Self {
            kernel: kernel.to_owned(),
            grid: [blocks, 1, 1],
            block: [threads, 1, 1],
            dynamic_shared: 0,
            args: args.iter().map(|arg| arg.to_le_bytes().to_vec()).collect(),
            quantum: 1 << 20,
            fuel: 1 << 26,
        }
    }
}

/// Where a variable lies.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Place {
    /// At an address of its own state space.
    Fixed(u64),
    /// At an offset into the frame of its function.
    Frame(u64),
    /// After the kernel's static shared memory.
    DynamicShared,
}

/// A function, ready to run.
#[derive(Default)]
pub(crate) struct Loaded {
    pub code: Vec<Decoded>,
    pub params: Vec<Place>,
    pub returns: Vec<Place>,
    pub variables: Vec<Place>,
    pub frame_bytes: u64,
    /// For a kernel: the end of its static shared memory, and the size of its parameters.
    pub shared_end: u64,
    pub param_bytes: u64,
    /// The offsets at which the local arrays of an nvcc frame begin, in order.
    pub array_starts: Vec<u64>,
}

impl Loaded {
    pub fn dynamic_shared_start(&self) -> u64 {
        self.shared_end.next_multiple_of(16)
    }
}

/// A module that is loaded into a [`Gpu`], and so into its clones.
pub struct Program<'a> {
    pub(crate) module: Module<'a>,
    pub(crate) variables: Vec<Place>,
    pub(crate) functions: Vec<Loaded>,
}

/// Takes room for `variable` at the end of an area.
fn take(end: &mut u64, variable: &Variable<'_>) -> u64 {
    let start = end.next_multiple_of(variable.align);
    *end = start + variable.size.unwrap_or(0);
    start
}

struct Loader<'g> {
    gpu: &'g mut Gpu,
    shared_end: u64,
    /// New variables that have an initialiser, by generic address.
    fresh: Vec<u64>,
}

impl Loader<'_> {
    fn place(&mut self, variable: &Variable<'_>, frame: &mut u64) -> Place {
        match (variable.space, variable.size) {
            (StateSpace::Shared, None) => Place::DynamicShared,
            (StateSpace::Shared, _) => Place::Fixed(take(&mut self.shared_end, variable)),
            (space @ (StateSpace::Global | StateSpace::Const), size) => {
                let base = self.gpu.symbol(variable.name).unwrap_or_else(|| {
                    let size = size.unwrap_or(0);
                    let base = self.gpu.reserve(space, size, variable.align);
                    self.gpu
                        .symbols
                        .insert(variable.name.to_owned(), base..base + size);
                    self.fresh.push(base);
                    base
                });
                Place::Fixed(from_generic(space, base))
            }
            _ => Place::Frame(take(frame, variable)),
        }
    }

    fn function(&mut self, function: &Function<'_>) -> Loaded {
        let mut loaded = Loaded::default();
        let mut frame = 0;
        let mut place_all = |variables: &[Variable<'_>]| -> Vec<Place> {
            variables
                .iter()
                .map(|variable| self.place(variable, &mut frame))
                .collect()
        };
        if let Some(body) = &function.body {
            loaded.variables = place_all(&body.variables);
            loaded.code = body.instructions.iter().map(decode).collect();
            loaded.array_starts = body
                .instructions
                .iter()
                .filter_map(|inst| array_start(body, inst))
                .collect();
            loaded.array_starts.sort_unstable();
        }
        loaded.returns = place_all(&function.returns);
        loaded.params = if function.is_kernel {
            function
                .params
                .iter()
                .map(|param| Place::Fixed(take(&mut loaded.param_bytes, param)))
                .collect()
        } else {
            place_all(&function.params)
        };
        Loaded {
            frame_bytes: frame,
            shared_end: self.shared_end,
            ..loaded
        }
    }
}

/// The offset in `add.u64 %rd, %SP, offset`, with which nvcc takes a local array's address.
pub(crate) fn array_start(body: &Body<'_>, inst: &ir::Instruction<'_>) -> Option<u64> {
    match (inst.mnemonic, &inst.operands[..]) {
        ("add.u64", [_, Operand::Register(base), Operand::Int(offset)]) => {
            matches!(body[*base].name, "%SP" | "%SPL").then_some(offset.cast_unsigned())
        }
        _ => None,
    }
}

/// The bits of a floating-point literal, as an operand of `bits` bits.
pub(crate) fn float_literal(text: &str, bits: u32) -> Option<u64> {
    let hex = || u64::from_str_radix(&text[2..], 16).ok();
    let value = match (text.get(..2), bits) {
        (Some("0f" | "0F"), 32) | (Some("0d" | "0D"), 64) => return hex(),
        (Some("0f" | "0F"), _) => f32::from_bits(hex()?.try_into().ok()?).into(),
        (Some("0d" | "0D"), _) => f64::from_bits(hex()?),
        _ => text.parse().ok()?,
    };
    Some(alu::from_real(value, bits))
}

impl<'a> Program<'a> {
    /// Parses `ptx`, and makes those of its variables that `gpu` does not have yet.
    pub fn load(gpu: &mut Gpu, ptx: &'a str) -> Result<Self> {
        let module = ir::parse(ptx).map_err(|error| Error(error.to_string()))?;
        let mut loader = Loader {
            gpu,
            shared_end: SHARED_START,
            fresh: Vec::new(),
        };
        let variables = module
            .variables
            .iter()
            .map(|variable| loader.place(variable, &mut 0))
            .collect();
        let mut functions: Vec<Loaded> =
            module.functions.iter().map(|_| Loaded::default()).collect();
        // Each kernel's own shared variables follow those that all kernels have.
        for kernels in [false, true] {
            let common_end = loader.shared_end;
            for (function, loaded) in module.functions.iter().zip(&mut functions) {
                if function.is_kernel == kernels {
                    *loaded = loader.function(function);
                    loader.shared_end = if kernels {
                        common_end
                    } else {
                        loader.shared_end
                    };
                }
            }
        }
        let Loader { fresh, .. } = loader;
        let program = Self {
            module,
            variables,
            functions,
        };
        let bodies = program
            .module
            .functions
            .iter()
            .filter_map(|function| function.body.as_ref());
        for variable in program
            .module
            .variables
            .iter()
            .chain(bodies.flat_map(|body| &body.variables))
        {
            if let Some(base) = gpu
                .symbol(variable.name)
                .filter(|base| fresh.contains(base))
            {
                program.initialise(gpu, variable, base)?;
            }
        }
        Ok(program)
    }

    fn initialise(&self, gpu: &mut Gpu, variable: &Variable<'_>, base: u64) -> Result<()> {
        let (Some(text), Some(ty)) = (variable.initializer, variable.ty) else {
            return Ok(());
        };
        let width = ty.bytes() as usize;
        let items = text
            .split([',', '{', '}'])
            .map(str::trim)
            .filter(|item| !item.is_empty());
        for (at, item) in (base..).step_by(width).zip(items) {
            let value = match ty.kind {
                TypeKind::Float => float_literal(item, ty.bits),
                _ => self.constant(gpu, item),
            };
            let value = value.ok_or_else(|| Error(format!("unknown initialiser {item}")))?;
            gpu.write(at, &value.to_le_bytes()[..width]);
        }
        Ok(())
    }

    /// The value of a number, a name, `generic(name)`, a sum of two, or `0xFF00(address)`.
    fn constant(&self, gpu: &Gpu, text: &str) -> Option<u64> {
        let text = text.trim();
        if let Some((digits, rest)) = text
            .strip_prefix("0x")
            .and_then(|rest| rest.split_once('('))
        {
            let mask = u64::from_str_radix(digits, 16).ok()?;
            return Some(
                (self.constant(gpu, rest.strip_suffix(')')?)? & mask) >> mask.trailing_zeros(),
            );
        }
        if let Some((left, right)) = text.split_once('+') {
            return Some(
                self.constant(gpu, left)?
                    .wrapping_add(self.constant(gpu, right)?),
            );
        }
        if let Some(name) = text.strip_prefix("generic(") {
            return gpu.symbol(name.strip_suffix(')')?);
        }
        if let Some(digits) = text.strip_prefix("0x") {
            return u64::from_str_radix(digits.trim_end_matches('U'), 16).ok();
        }
        let variable = self
            .module
            .variables
            .iter()
            .find(|variable| variable.name == text);
        let function = || {
            self.function_index(text)
                .ok()
                .map(|_| function_address(text))
        };
        let number = || {
            text.trim_end_matches('U')
                .parse()
                .ok()
                .or(text.parse().ok().map(i64::cast_unsigned))
        };
        variable
            .and_then(|found| Some(from_generic(found.space, gpu.symbol(text)?)))
            .or_else(number)
            .or_else(function)
    }

    fn function_index(&self, name: &str) -> Result<usize> {
        let index = self
            .module
            .functions
            .iter()
            .position(|function| function.name == name);
        index.ok_or_else(|| Error(format!("the module has no function {name}")))
    }

    /// The shared address of the dynamic array in `kernel`.
    pub(crate) fn dynamic_shared_start(&self, kernel: &str) -> Result<u64> {
        Ok(self.functions[self.function_index(kernel)?].dynamic_shared_start())
    }

    /// Where each parameter of `kernel` lies in the packed buffer.
    fn param_ranges(&self, kernel: usize) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.module.functions[kernel]
            .params
            .iter()
            .map(move |param| {
                let start = take(&mut end, param);
                let [start, end] =
                    [start, end].map(|offset| usize::try_from(offset).unwrap_or(usize::MAX));
                start..end
            })
    }

    /// The arguments of `call`, packed as the driver would.
    pub fn pack(&self, call: &Call) -> Result<Vec<u8>> {
        let kernel = self.function_index(&call.kernel)?;
        if self.param_ranges(kernel).count() != call.args.len() {
            return fail(format!(
                "{} does not take {} arguments",
                call.kernel,
                call.args.len()
            ));
        }
        let mut packed = Vec::new();
        for (range, arg) in self.param_ranges(kernel).zip(&call.args) {
            let Some(bytes) = arg.get(..range.len()) else {
                return fail(format!(
                    "{} bytes given for a parameter of {}",
                    arg.len(),
                    range.len()
                ));
            };
            packed.resize(range.start, 0);
            packed.extend(bytes);
        }
        Ok(packed)
    }

    /// Runs a kernel as hardware would: an unmapped or misaligned access is an error.
    pub fn run(&self, gpu: &mut Gpu, call: &Call) -> Result<Trace> {
        self.launch(gpu, call, false)
    }

    /// Runs a kernel with a check at every access. A bad one is suppressed, and loads zero.
    ///
    /// A pointer that comes from a variable or a local array is held to it while it stays in
    /// registers and parameters. Any other may reach any live object.
    pub fn run_oracle(&self, gpu: &mut Gpu, call: &Call) -> Result<Trace> {
        self.launch(gpu, call, true)
    }

    fn launch(&self, gpu: &mut Gpu, call: &Call, oracle: bool) -> Result<Trace> {
        let (kernel, params) = (self.function_index(&call.kernel)?, self.pack(call)?);
        let mut trace = Trace::default();
        for index in points(call.grid) {
            let shared = Bytes::filled(GARBAGE);
            let (gpu, trace) = (&mut *gpu, &mut trace);
            Block {
                program: self,
                gpu,
                call,
                kernel,
                params: &params,
                index,
                shared,
                trace,
                oracle,
            }
            .run()?;
        }
        Ok(trace)
    }
}

/// The indexes of a grid or block, with `x` running fastest.
pub(crate) fn points([xs, ys, zs]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..zs).flat_map(move |z| (0..ys).flat_map(move |y| (0..xs).map(move |x| [x, y, z])))
}
