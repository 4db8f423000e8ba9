//! Adds exact bounds checks to the machine code of a CUDA kernel.
//!
//! [`rewrite`] takes one kernel of a cubin. It gives a cubin that holds only the checked kernel, and
//! a [`Plan`] by which the host fills that kernel's one extra parameter at each launch. Nothing here
//! needs a GPU, a driver or a toolkit. `docs/internals/machine-code.md` has the design.

mod analysis;
mod checks;
mod cubin;
mod emit;
pub mod isa;
mod links;
mod parameter;
mod pipeline;
mod plan;
mod resources;
mod sites;

pub use cubin::{MAX_INSTRUCTIONS, is_device_runtime_kernel};
pub use parameter::Environment;
pub use pipeline::rewrite;
pub use plan::{Constants, Plan};

/// What is compiled into the checks.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Where the runtime maps [`gpusafe_uapi::device::Metadata`].
    pub metadata_address: u64,
    /// Tells this kernel's records in the log from those of others.
    pub tag: u64,
    /// Whether a finding ends the program. Then a kernel that makes one is stopped.
    pub halts: bool,
    /// A bad access that cannot fault is recorded and happens, since the host may suppress its finding.
    pub permissive: bool,
    /// Whether it also records reads of [unwritten](gpusafe_uapi::device::unwritten) global memory.
    pub uninitialised: bool,
    /// What the kernel is known to do on purpose.
    pub tolerance: Tolerance,
    /// Adds the checked kernel to the whole module, where it can call CUDA's device runtime. That
    /// module must be loaded in place of the original, and uses CUDA's own heap.
    pub in_module: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            metadata_address: gpusafe_uapi::device::DEFAULT_METADATA_ADDRESS,
            tag: 1,
            halts: true,
            permissive: false,
            uninitialised: false,
            tolerance: Tolerance::default(),
            in_module: false,
        }
    }
}

/// Accesses that need only start inside their object. They are aligned, so they stay in its padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tolerance {
    /// Reads of a whole vector, whose last elements are ignored.
    pub vector_reads: bool,
    /// Atomic additions to two 16-bit numbers, which add zero to the second.
    pub paired_additions: bool,
}

impl Tolerance {
    fn covers(self, access: &isa::Access) -> bool {
        self.vector_reads && access.operation == gpusafe_plan::Operation::Read && access.bytes > 4
            || self.paired_additions && access.is_pair_of_halves
    }
}

/// What only the loaded program can tell.
pub trait Program {
    /// The address of a variable of the original module.
    fn variable(&mut self, name: &str) -> Option<u64>;
    /// The functions that serve in-kernel `malloc` and `free`. Without them, CUDA's own do.
    fn heap_functions(&mut self) -> Option<HeapFunctions>;
}

/// A program that is not loaded, for looking at what a kernel would become. Its addresses are made up.
#[derive(Clone, Copy, Debug)]
pub struct Offline;

impl Program for Offline {
    fn variable(&mut self, _: &str) -> Option<u64> {
        Some(1 << 40)
    }

    fn heap_functions(&mut self) -> Option<HeapFunctions> {
        Some(HeapFunctions {
            malloc: 1 << 41,
            free: 1 << 42,
            registers: 32,
            stack: 64,
        })
    }
}

/// Device functions that take the place of `malloc` and `free`. After the original's argument they
/// take the heap and the original function. `free` then takes a site and a tag, too.
#[derive(Clone, Copy, Debug)]
pub struct HeapFunctions {
    /// The address of the one.
    pub malloc: u64,
    /// The address of the other.
    pub free: u64,
    /// The registers that they need.
    pub registers: u8,
    /// The bytes of stack that they need.
    pub stack: u32,
}

/// A checked kernel.
#[derive(Debug)]
pub struct Rewritten {
    /// Holds the kernel under its own name, or under [`gpusafe_plan::name_in_module`].
    pub cubin: Vec<u8>,
    /// What its launches and reports need.
    pub plan: Plan,
    /// The addresses of the variables that it uses.
    pub variables: Vec<u64>,
}

/// Why a kernel stays as it is. The text is meant for users.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The cubin does not follow its format.
    #[error("its cubin is damaged: {0}")]
    Damaged(String),
    /// It is for GPUs whose instructions are not known.
    #[error("gpusafe cannot check machine code for sm_{0}")]
    Architecture(u32),
    /// It has an opcode, attribute or relocation that is not known.
    #[error("its machine code has {0}, which gpusafe does not know")]
    Unknown(String),
    /// The cubin has no kernel of that name.
    #[error("its cubin has no such kernel")]
    NoKernel,
    /// A copy of the kernel would have its functions at other addresses.
    #[error("its machine code uses pointers to functions")]
    FunctionAddress,
    /// It calls into NVIDIA's own code.
    #[error("its machine code uses CUDA's device runtime")]
    DeviceRuntime,
    /// The original module would not give the address of a variable.
    #[error("the address of {0} is not known")]
    NoVariable(String),
    /// It has too much of something.
    #[error("its machine code has too many {0}")]
    Limit(&'static str),
}

impl Refusal {
    fn damaged(what: impl ToString) -> Self {
        Self::Damaged(what.to_string())
    }
}

impl From<object::Error> for Refusal {
    fn from(error: object::Error) -> Self {
        Self::damaged(error)
    }
}
