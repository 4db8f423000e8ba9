//! The ptxas options that a module was built with. Compiling it again must keep them, since some
//! change results or decide whether a launch fits.

use serde::{Deserialize, Serialize};

/// A recorded ptxas command line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CompileOptions {
    /// `-maxrregcount`.
    pub max_registers: Option<u32>,
    /// `-O`.
    pub optimisation: Option<u32>,
    /// `-g`.
    pub debug: bool,
    /// `-lineinfo`.
    pub line_info: bool,
    /// `--fmad false`: products and sums are rounded apart.
    pub unfused: bool,
    /// `--compile-only`: the module is to be linked with others.
    pub relocatable: bool,
    /// The remaining words that bear on the code, such as `-dlcm=cg`.
    pub other: Vec<String>,
}

impl CompileOptions {
    /// Reads a command line, as a fatbin or a cubin records it.
    pub fn parse(line: &str) -> Self {
        let mut options = Self::default();
        let mut words = line
            .split_whitespace()
            .filter(|word| !word.ends_with(".ptx"));
        while let Some(word) = words.next() {
            let Some(option) = word.strip_prefix("--").or(word.strip_prefix('-')) else {
                options.other.push(word.to_owned());
                continue;
            };
            let (name, joined) = match option.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None if matches!(option.as_bytes(), [b'O', b'0'..=b'9']) => {
                    ("O", Some(&option[1..]))
                }
                None => (option, None),
            };
            let mut value = || joined.or_else(|| words.next()).unwrap_or_default();
            match name {
                "maxrregcount" => options.max_registers = value().parse().ok(),
                "O" | "opt-level" => options.optimisation = value().parse().ok(),
                "fmad" => options.unfused = matches!(value(), "false" | "0"),
                "g" | "device-debug" => options.debug = true,
                "lineinfo" | "generate-line-info" => options.line_info = true,
                "c" | "compile-only" => options.relocatable = true,
                // The device decides these, or they only concern the tool's own output.
                "arch" | "gpu-name" | "m" | "machine" | "o" | "output-file" => drop(value()),
                // With threads of its own, the compiler answers an error by aborting the program.
                "split-compile" => drop(value()),
                "m64" | "v" | "verbose" | "Werror" | "warning-as-error" => {}
                _ => options.other.push(word.to_owned()),
            }
        }
        options
    }

    /// The options as ptxas takes them, without a target or files.
    pub fn arguments(&self) -> Vec<String> {
        let switches = [
            (self.debug, "-g"),
            (self.line_info, "--generate-line-info"),
            (self.unfused, "--fmad=false"),
            (self.relocatable, "--compile-only"),
        ];
        let mut words = self.other.clone();
        words.extend(
            self.max_registers
                .map(|count| format!("-maxrregcount={count}")),
        );
        words.extend(self.optimisation.map(|level| format!("-O{level}")));
        words.extend(
            switches
                .iter()
                .filter(|(on, _)| *on)
                .map(|(_, word)| (*word).to_owned()),
        );
        words
    }

    /// [`Self::arguments`] as one line.
    pub fn command_line(&self) -> String {
        self.arguments().join(" ")
    }
}
