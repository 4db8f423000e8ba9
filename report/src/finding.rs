//! One memory error, with all that is known about it.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use crate::json::{hex, optional_hex};
use crate::{Name, keywords};

keywords! {
    /// What went wrong.
    Kind {
        /// An access outside the object that its pointer came from.
        OutOfBounds = "out-of-bounds",
        /// An access to a freed object.
        UseAfterFree = "use-after-free",
        /// An access to the frame of a function that has returned.
        UseAfterReturn = "use-after-return",
        /// A second free of one object.
        DoubleFree = "double-free",
        /// A free of something that the matching allocator did not return.
        InvalidFree = "invalid-free",
        /// An address that is not a multiple of the access size.
        Misaligned = "misaligned-access",
        /// An access through a null pointer.
        NullAccess = "null-access",
        /// An access far from any object.
        WildAccess = "wild-access",
        /// The bytes next to an object were changed.
        CanaryOverwritten = "canary-overwritten",
        /// The header of a device-heap object was changed.
        CorruptHeapHeader = "corrupt-heap-header",
        /// An allocation that was never freed.
        Leak = "leak",
        /// A tensor map that describes more than its allocation holds.
        TensorMapOutOfBounds = "tensor-map-out-of-bounds",
        /// A read of memory that nothing has written.
        UninitialisedRead = "uninitialised-read",
        /// An `assert` that failed in a kernel.
        DeviceAssert = "device-assert",
    }
}

keywords! {
    /// What an access does.
    Operation {
        /// Loads.
        Read = "read",
        /// Stores.
        Write = "write",
        /// Loads and stores in one step.
        Atomic = "atomic",
    }
}

keywords! {
    /// The memory that an access went to.
    Space {
        /// Device memory that the host allocated, and `__device__` variables.
        Global = "global",
        /// A block's shared memory.
        Shared = "shared",
        /// A thread's stack.
        Local = "local",
        /// `__constant__` variables.
        Constant = "constant",
        /// Memory from in-kernel `malloc`.
        Heap = "heap",
        /// Managed memory.
        Managed = "managed",
        /// Pinned or registered host memory.
        Host = "host",
    }
}

keywords! {
    /// How an error was noticed.
    Detector {
        /// A check in the kernel.
        ExactCheck = "exact-check",
        /// A hardware fault. [`Finding::address`] is the first byte of the page.
        GuardPage = "guard-page",
        /// A changed canary, some time after the write.
        Canary = "canary",
        /// A check of the arguments of a CUDA call.
        HostCall = "host-call",
        /// The search for leaks at exit.
        LeakCheck = "leak-check",
    }
}

/// One memory error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// What went wrong.
    pub kind: Kind,
    /// How it was noticed.
    pub detector: Detector,
    /// What the access did.
    pub operation: Option<Operation>,
    /// Bytes accessed; for a leak, the bytes of all [`Finding::count`] allocations.
    pub size: Option<u64>,
    /// The memory accessed.
    pub space: Option<Space>,
    /// First byte accessed, or the pointer freed.
    #[serde(with = "optional_hex")]
    pub address: Option<u64>,
    /// The code that did it.
    pub origin: Origin,
    /// The object that it was meant for.
    pub object: Option<Object>,
    /// What a kernel asserted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub assertion: Option<String>,
    /// The host stack of the launch or call in [`Finding::origin`].
    pub stack: Vec<Frame>,
    /// Further remarks, a line each.
    pub notes: Vec<String>,
    /// How often it happened.
    pub count: u64,
    /// The process. The reporter fills in this field and those below.
    pub pid: u32,
    /// Milliseconds since the Unix epoch.
    pub time_ms: u64,
    /// The process's rank in a distributed job.
    pub rank: Option<u32>,
}

/// The code behind a finding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Origin {
    /// A known kernel.
    Kernel(KernelSite),
    /// A CUDA call on the host.
    Call {
        /// The function called.
        name: String,
    },
    /// One of several launches.
    Candidates {
        /// Those that could have done it, the likeliest first.
        launches: Vec<Launch>,
    },
    /// Not known, or as for a leak, none.
    Unknown,
}

/// A place in a running kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelSite {
    /// The kernel.
    pub kernel: Name,
    /// The device function, if the place is not in the kernel's own body.
    pub function: Option<Name>,
    /// The source line, then the lines that it was inlined at.
    pub lines: Vec<SourceLine>,
    /// Bytes from the start of the original machine code, if that is what was checked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    /// `threadIdx`.
    pub thread: Option<[u32; 3]>,
    /// `blockIdx`.
    pub block: Option<[u32; 3]>,
}

/// A launch that may be behind a finding.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// The kernel.
    pub kernel: Name,
    /// Where it was launched.
    pub stack: Vec<Frame>,
    /// One of its arguments points into the finding's object.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_given: bool,
}

/// A line of the program's source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceLine {
    /// Path as the compiler recorded it.
    pub file: String,
    /// Line number, from 1.
    pub line: u32,
}

/// An allocation or a variable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// Its first byte.
    #[serde(with = "hex")]
    pub base: u64,
    /// Its size in bytes.
    pub size: u64,
    /// The function that allocated it.
    pub allocator: Option<String>,
    /// Its demangled name, if it is a variable.
    pub variable: Option<String>,
    /// Where it was allocated.
    pub allocated: Vec<Frame>,
    /// Where it was freed. Empty if it is live.
    pub freed: Vec<Frame>,
}

/// One call on a host stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// Demangled name of the calling function.
    pub function: Option<String>,
    /// Its source file.
    pub file: Option<String>,
    /// The line of the call.
    pub line: Option<u32>,
    /// Path of the executable or library.
    pub module: Option<String>,
    /// Address of the call as `addr2line` takes it; without a module, its address in the process.
    #[serde(with = "hex")]
    pub offset: u64,
}

impl Finding {
    /// A finding about which nothing more is known yet.
    pub fn new(kind: Kind, detector: Detector) -> Self {
        Self {
            kind,
            detector,
            operation: None,
            size: None,
            space: None,
            address: None,
            origin: Origin::Unknown,
            object: None,
            assertion: None,
            stack: Vec::new(),
            notes: Vec::new(),
            count: 1,
            pid: 0,
            time_ms: 0,
            rank: None,
        }
    }

    /// Equal for repeats: the same mistake, by the same code, on objects from the same place.
    pub(crate) fn identity(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.kind, self.detector, self.operation, self.space).hash(&mut hasher);
        match &self.origin {
            Origin::Kernel(site) => {
                let offset = site.offset.filter(|_| site.lines.is_empty());
                (&site.kernel, &site.function, &site.lines, offset).hash(&mut hasher);
            }
            Origin::Call { name } => (name, &self.stack).hash(&mut hasher),
            Origin::Candidates { .. } | Origin::Unknown => {}
        }
        if let Some(object) = &self.object {
            (&object.variable, &object.allocated).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Starts launch stacks at the launch. nvcc routes it through a host function named like the kernel.
    pub(crate) fn drop_host_stubs(&mut self) {
        let drop_stub = |kernel: &Name, stack: &mut Vec<Frame>| {
            let function = stack.first().and_then(|frame| frame.function.as_deref());
            // Debug information may have the name without its parameters.
            let rest = function.and_then(|function| kernel.name.strip_prefix(function));
            if stack.len() > 1 && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('('))
            {
                stack.remove(0);
            }
        };
        match &mut self.origin {
            Origin::Kernel(site) => drop_stub(&site.kernel, &mut self.stack),
            Origin::Candidates { launches } => {
                for launch in launches {
                    drop_stub(&launch.kernel, &mut launch.stack);
                }
            }
            Origin::Call { .. } | Origin::Unknown => {}
        }
    }

    /// The launches that may be behind it, if the very one is not known.
    pub(crate) fn candidates(&self) -> &[Launch] {
        match &self.origin {
            Origin::Candidates { launches } => launches,
            _ => &[],
        }
    }

    /// The place in a kernel, if it is known.
    pub fn site(&self) -> Option<&KernelSite> {
        match &self.origin {
            Origin::Kernel(site) => Some(site),
            _ => None,
        }
    }

    /// The host stacks that it holds, with what happened at each; candidates aside.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = (&'static str, &[Frame])> {
        let verb = self.site().map_or("called", |_| "launched");
        let of_object = self
            .object
            .iter()
            .flat_map(|object| [("allocated", &*object.allocated), ("freed", &*object.freed)]);
        std::iter::once((verb, &*self.stack))
            .chain(of_object)
            .filter(|(_, frames)| !frames.is_empty())
    }
}

/// Parts of the paths of installed packages, of system headers, and of code that PyTorch generates.
const FOREIGN_PATHS: [&str; 8] = [
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/usr/include/",
    "/include/cccl/",
    "/include/thrust/",
    "/include/cub/",
    "/torchinductor_",
];

impl Frame {
    /// Whether it is in code that the user wrote, as far as its paths tell.
    pub(crate) fn is_programs_own(&self) -> bool {
        // Python's own modules, and PyTorch's traced graphs, have no file.
        let is_foreign = |path: &String| {
            FOREIGN_PATHS.iter().any(|part| path.contains(part))
                || path.starts_with("<frozen ")
                || path.starts_with("<eval_with_key>")
        };
        !self.file.iter().chain(&self.module).any(is_foreign)
    }

    /// The line of the call, if the module has debug information.
    pub fn source(&self) -> Option<SourceLine> {
        Some(SourceLine {
            file: self.file.clone()?,
            line: self.line?,
        })
    }
}
