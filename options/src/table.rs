//! Every option: its name, its help, and what it sets.

use std::path::PathBuf;

use crate::Options;
use crate::values::{Parsed, alignment, keyword, number, pattern, percent, size, switch};

/// One option.
#[derive(Debug)]
pub struct Spec {
    /// The flag without its dashes. As a key it may have `_` for `-`.
    pub name: &'static str,
    /// Stands for the value in help.
    pub placeholder: &'static str,
    /// The default as a user would type it, if there is one.
    pub default: Option<&'static str>,
    /// What it does, in a sentence.
    pub help: &'static str,
    /// What it takes.
    pub shape: Shape,
}

/// The kind of value that an option takes, with the function that stores it.
#[derive(Debug)]
pub enum Shape {
    /// On or off; on if it has no value.
    Switch(fn(&mut Options) -> &mut bool),
    /// A word or number.
    Text(fn(&mut Options, &str) -> Parsed<()>),
    /// A path, which is made absolute.
    Path(fn(&mut Options, PathBuf)),
    /// A path in which `%` has a meaning.
    Template(fn(&mut Options, PathBuf)),
}

/// The options, in the order of the help.
pub static TABLE: &[Spec] = &[
    Spec {
        name: "mode",
        placeholder: "full|guard",
        default: Some("full"),
        help: "Check every access exactly, or use guard pages and canaries only",
        shape: Shape::Text(|o, text| keyword(text).map(|mode| o.mode = mode)),
    },
    Spec {
        name: "on-error",
        placeholder: "stop|continue",
        default: Some("stop"),
        help: "After a finding, fail all later CUDA calls, or skip the access and go on",
        shape: Shape::Text(|o, text| keyword(text).map(|action| o.on_error = action)),
    },
    Spec {
        name: "error-exitcode",
        placeholder: "STATUS",
        default: Some("86"),
        help: "Exit status of a run with a finding; 0 keeps the program's",
        shape: Shape::Text(|o, text| number(text, 0..=255).map(|n| o.report.error_exitcode = n)),
    },
    Spec {
        name: "leak-check",
        placeholder: "on|off",
        default: Some("off"),
        help: "Report allocations that were never freed",
        shape: Shape::Switch(|o| &mut o.leak_check),
    },
    Spec {
        name: "require-checked",
        placeholder: "PERCENT",
        default: None,
        help: "Fail the run if fewer of its launches were checked exactly or by operands",
        shape: Shape::Text(|o, text| percent(text).map(|p| o.report.require_checked = Some(p))),
    },
    Spec {
        name: "kernel-include",
        placeholder: "PATTERN",
        default: None,
        help: "Give exact checks only to matching kernels; may be repeated",
        shape: Shape::Text(|o, text| pattern(text).map(|p| o.kernel_include.push(p))),
    },
    Spec {
        name: "kernel-exclude",
        placeholder: "PATTERN",
        default: None,
        help: "Give no exact checks to matching kernels; may be repeated",
        shape: Shape::Text(|o, text| pattern(text).map(|p| o.kernel_exclude.push(p))),
    },
    Spec {
        name: "suppressions",
        placeholder: "FILE",
        default: None,
        help: "Ignore the findings that this file describes; may be repeated",
        shape: Shape::Path(|o, path| o.report.suppressions.push(path)),
    },
    Spec {
        name: "log-file",
        placeholder: "FILE",
        default: None,
        help: "Report to this file instead of standard error; %p is the process id",
        shape: Shape::Template(|o, path| o.report.log_file = Some(path)),
    },
    Spec {
        name: "format",
        placeholder: "text|json|sarif",
        default: Some("text"),
        help: "Form of the findings and the summary",
        shape: Shape::Text(|o, text| keyword(text).map(|format| o.report.format = format)),
    },
    Spec {
        name: "print-limit",
        placeholder: "COUNT",
        default: Some("100"),
        help: "Most findings that a process prints; 0 prints all",
        shape: Shape::Text(|o, text| number(text, 0..=u64::MAX).map(|n| o.report.print_limit = n)),
    },
    Spec {
        name: "stats",
        placeholder: "on|off",
        default: Some("off"),
        help: "Add every note, allocations, memory overhead and every kernel to the summary",
        shape: Shape::Switch(|o| &mut o.report.stats),
    },
    Spec {
        name: "blocking-launches",
        placeholder: "on|off",
        default: Some("off"),
        help: "Wait for each launch, so that a hardware fault names its kernel",
        shape: Shape::Switch(|o| &mut o.blocking_launches),
    },
    Spec {
        name: "uninitialised",
        placeholder: "on|off",
        default: Some("off"),
        help: "Report reads of memory that nothing has written",
        shape: Shape::Switch(|o| &mut o.uninitialised),
    },
    Spec {
        name: "provenance",
        placeholder: "relaxed|strict",
        default: Some("relaxed"),
        help: "With strict, also report a pointer moved into another live allocation",
        shape: Shape::Text(|o, text| keyword(text).map(|rule| o.provenance = rule)),
    },
    Spec {
        name: "machine-code",
        placeholder: "off|tested|all",
        default: Some("tested"),
        help: "GPUs on which kernels without PTX are checked: tested is sm_90, all adds sm_80 to sm_89",
        shape: Shape::Text(|o, text| keyword(text).map(|gpus| o.machine_code = gpus)),
    },
    Spec {
        name: "alignment",
        placeholder: "BYTES",
        default: Some("512"),
        help: "Alignment of objects with guard pages; less leaves less slack before the page",
        shape: Shape::Text(|o, text| alignment(text).map(|bytes| o.alignment = bytes)),
    },
    Spec {
        name: "guard-side",
        placeholder: "end|start",
        default: Some("end"),
        help: "The side of an allocation that touches its guard page",
        shape: Shape::Text(|o, text| keyword(text).map(|side| o.guard_side = side)),
    },
    Spec {
        name: "canaries",
        placeholder: "on|off",
        default: Some("on"),
        help: "Watch the slack around allocations for writes by unchecked kernels",
        shape: Shape::Switch(|o| &mut o.canaries),
    },
    Spec {
        name: "tensors",
        placeholder: "on|off",
        default: Some("on"),
        help: "Give each PyTorch tensor its own bounds, and a tag or guard pages",
        shape: Shape::Switch(|o| &mut o.tensors),
    },
    Spec {
        name: "arrays",
        placeholder: "on|off",
        default: Some("on"),
        help: "Check the kernels of CuPy, Numba and JAX exactly, and give each array its own bounds",
        shape: Shape::Switch(|o| &mut o.arrays),
    },
    Spec {
        name: "redzone-ratio",
        placeholder: "SHARE",
        default: Some("0.5"),
        help: "Gap beside an object in a pool, as a share of its size",
        shape: Shape::Text(|o, text| number(text, 0.0..=16.0).map(|share| o.redzone_ratio = share)),
    },
    Spec {
        name: "redzone-bytes",
        placeholder: "BYTES",
        default: Some("256"),
        help: "Least gap beside an object in a pool",
        shape: Shape::Text(|o, text| size(text).map(|bytes| o.redzone_bytes = bytes)),
    },
    Spec {
        name: "quarantine-size",
        placeholder: "BYTES",
        default: Some("8M"),
        help: "Freed small blocks, managed and pinned memory to hold back from reuse",
        shape: Shape::Text(|o, text| size(text).map(|bytes| o.quarantine_size = bytes)),
    },
    Spec {
        name: "cache-dir",
        placeholder: "DIR",
        default: None,
        help: "Keep instrumented modules here instead of in the user's cache folder",
        shape: Shape::Path(|o, path| o.cache_dir = Some(path)),
    },
    Spec {
        name: "socket",
        placeholder: "PATH",
        default: None,
        help: "Attach to the gpusafed that listens here; GPUSAFE_SOCKET does the same",
        shape: Shape::Path(|o, path| o.socket = Some(path)),
    },
    Spec {
        name: "verbose",
        placeholder: "on|off",
        default: Some("off"),
        help: "Log what the runtime does to standard error",
        shape: Shape::Switch(|o| &mut o.verbose),
    },
];

impl Spec {
    /// The option called `name`, in any case and with `_` allowed for `-`.
    pub fn named(name: &str) -> Option<&'static Self> {
        let name = name
            .trim_start_matches('-')
            .to_ascii_lowercase()
            .replace('_', "-");
        TABLE.iter().find(|spec| spec.name == name)
    }

    /// Stores `value`, or says what was expected.
    pub(crate) fn apply(&self, options: &mut Options, value: &std::ffi::OsStr) -> Parsed<()> {
        match self.shape {
            Shape::Switch(field) => *field(options) = switch(&value.to_string_lossy())?,
            Shape::Text(store) => store(options, &value.to_string_lossy())?,
            Shape::Path(_) | Shape::Template(_) if value.is_empty() => return Err("a path".into()),
            Shape::Path(store) | Shape::Template(store) => store(options, value.into()),
        }
        Ok(())
    }
}
