//! The options of gpusafe.
//!
//! Each row of [`TABLE`] is both a flag of `gpusafectl run` and a key of `GPUSAFE_OPTIONS`.

mod settings;
mod table;
mod values;

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use gpusafe_report::{Config, Keyword, Name, Pattern, inherited_spool, keywords};
use gpusafe_uapi::protocol;

pub use settings::Settings;
pub use table::{Shape, Spec, TABLE};

/// The environment variable that turns gpusafe on.
pub const SWITCH_VARIABLE: &str = "GPUSAFE";
/// The environment variable that holds [`Settings`].
pub const OPTIONS_VARIABLE: &str = "GPUSAFE_OPTIONS";

keywords! {
    /// Which layers protect the program.
    Mode {
        /// Exact checks in kernels, and tags or guard pages.
        Full = "full",
        /// Guard pages and canaries; kernels stay as they are.
        Guard = "guard",
    }
}

impl From<Mode> for protocol::Mode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Full => Self::Full,
            Mode::Guard => Self::Guard,
        }
    }
}

impl From<protocol::Mode> for Mode {
    fn from(mode: protocol::Mode) -> Self {
        match mode {
            protocol::Mode::Full => Self::Full,
            protocol::Mode::Guard => Self::Guard,
        }
    }
}

keywords! {
    /// What a process does after a finding.
    OnError {
        /// It exits.
        Stop = "stop",
        /// It goes on without the bad access.
        Continue = "continue",
    }
}

keywords! {
    /// The end of an allocation that touches unmapped memory.
    GuardSide {
        /// Overflows fault.
        End = "end",
        /// Underflows fault.
        Start = "start",
    }
}

keywords! {
    /// Whether a pointer may be moved from one live object into another.
    Provenance {
        /// It may, where correct programs are known to do so.
        Relaxed = "relaxed",
        /// It may not.
        Strict = "strict",
    }
}

keywords! {
    /// The GPUs on which kernels without usable PTX are checked in their machine code.
    MachineCode {
        /// None.
        Off = "off",
        /// Those on which these checks have run: sm_90.
        Tested = "tested",
        /// Also sm_80, sm_86, sm_87 and sm_89.
        All = "all",
    }
}

/// The value of every option.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Which layers protect the program.
    pub mode: Mode,
    /// Whether the environment names the mode. If not, a daemon's policy picks it.
    pub mode_is_chosen: bool,
    /// What a process does after a finding.
    pub on_error: OnError,
    /// Alignment of allocations in bytes, a power of two.
    pub alignment: u64,
    /// The end of an allocation that touches unmapped memory.
    pub guard_side: GuardSide,
    /// Whether a pointer may be moved from one live object into another.
    pub provenance: Provenance,
    /// The GPUs on which machine code is checked.
    pub machine_code: MachineCode,
    /// If not empty, only these kernels get exact checks.
    pub kernel_include: Vec<Pattern>,
    /// These kernels get no exact checks.
    pub kernel_exclude: Vec<Pattern>,
    /// Allocations that are live at exit are findings.
    pub leak_check: bool,
    /// Every launch is waited for.
    pub blocking_launches: bool,
    /// Whether reads of memory that nothing has written are findings.
    pub uninitialised: bool,
    /// The slack around allocations holds canaries.
    pub canaries: bool,
    /// Each of PyTorch's tensors has its own bounds, and a tag or guard pages.
    pub tensors: bool,
    /// CuPy, Numba and JAX keep their PTX, and each of their arrays has its own bounds.
    pub arrays: bool,
    /// The redzone of an object in a pool, as a share of its size.
    pub redzone_ratio: f64,
    /// The least redzone of an object in a pool.
    pub redzone_bytes: u64,
    /// Where instrumented modules are kept, if not in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// Bytes of freed memory to hold back from reuse, where it stays mapped.
    pub quarantine_size: u64,
    /// The daemon's socket, if not the usual one.
    pub socket: Option<PathBuf>,
    /// The runtime logs what it does.
    pub verbose: bool,
    /// What to report, and where.
    pub report: Config,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            mode: Mode::Full,
            mode_is_chosen: false,
            on_error: OnError::Stop,
            alignment: 512,
            guard_side: GuardSide::End,
            provenance: Provenance::Relaxed,
            machine_code: MachineCode::Tested,
            kernel_include: Vec::new(),
            kernel_exclude: Vec::new(),
            leak_check: false,
            blocking_launches: false,
            uninitialised: false,
            canaries: true,
            tensors: true,
            arrays: true,
            redzone_ratio: 0.5,
            redzone_bytes: 256,
            cache_dir: None,
            quarantine_size: 8 << 20,
            socket: None,
            verbose: false,
            report: Config::default(),
        }
    }
}

/// An option that gpusafe cannot take.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No option has this name.
    #[error("unknown option `{name:.80}` in {OPTIONS_VARIABLE}; did you mean `{nearest}`?")]
    Unknown {
        /// The name as typed.
        name: String,
        /// The most similar key.
        nearest: String,
    },
    /// An option has a value that it does not take.
    #[error("`{value:.200}` is not a value of {name}: expected {expected}")]
    Value {
        /// The option.
        name: &'static str,
        /// The value as typed.
        value: String,
        /// What it takes.
        expected: String,
    },
    /// The text is not a list of settings.
    #[error("{OPTIONS_VARIABLE} is malformed at `{near:.80}`: {advice}")]
    Syntax {
        /// The text from the faulty setting on.
        near: String,
        /// How to mend it.
        advice: &'static str,
    },
}

impl Options {
    /// The options of this process, or `None` if gpusafe is off.
    ///
    /// Relative paths are taken from the current folder, and stay there when it changes.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let switch = Switch::from_env()?;
        if switch == Switch::Off {
            return Ok(None);
        }
        let settings = Settings::from_env(switch)?;
        let mut options = settings.options()?;
        options.mode_is_chosen = settings.has("mode");
        options.report.spool = inherited_spool();
        Ok(Some(options))
    }

    /// The bytes to leave unused beside an object of `size` bytes in a pool.
    pub fn redzone(&self, size: u64) -> u64 {
        #[allow(clippy::cast_possible_truncation, reason = "it saturates")]
        let share = (size as f64 * self.redzone_ratio).ceil() as u64;
        share.max(self.redzone_bytes)
    }

    /// Whether the include and exclude patterns leave the kernel `mangled` its exact checks.
    pub fn checks_kernel(&self, mangled: &str) -> bool {
        if self.kernel_include.is_empty() && self.kernel_exclude.is_empty() {
            return true;
        }
        let name = Name::new(mangled);
        let matches = |pattern: &Pattern| name.spellings().iter().any(|name| pattern.matches(name));
        (self.kernel_include.is_empty() || self.kernel_include.iter().any(matches))
            && !self.kernel_exclude.iter().any(matches)
    }
}

/// The meaning of [`SWITCH_VARIABLE`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    /// gpusafe does nothing.
    Off,
    /// gpusafe is on, in this mode if one is named.
    On(Option<Mode>),
}

impl Switch {
    /// The meaning of the variable's `value`, which is empty if it is unset.
    pub fn parse(value: &OsStr) -> Result<Self, Error> {
        let value = value.to_string_lossy();
        match (values::switch(value.trim()), Mode::from_word(value.trim())) {
            _ if value.trim().is_empty() => Ok(Self::Off),
            (Ok(false), _) => Ok(Self::Off),
            (Ok(true), mode) | (_, mode @ Some(_)) => Ok(Self::On(mode)),
            (Err(_), None) => Err(Error::Value {
                name: SWITCH_VARIABLE,
                value: value.into_owned(),
                expected: "0, 1, full or guard".to_owned(),
            }),
        }
    }

    /// The meaning of the variable in this process.
    pub fn from_env() -> Result<Self, Error> {
        Self::parse(&env::var_os(SWITCH_VARIABLE).unwrap_or_default())
    }
}
