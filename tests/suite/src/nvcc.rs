//! Finds the CUDA toolkit and builds programs with it, each only when its code has changed.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process::{self, End};

/// The target of a program whose own flags name none.
pub const ARCH: &str = "-arch=sm_90";
const COMPILE_LIMIT: Duration = Duration::from_secs(1800);

/// An installed CUDA compiler.
#[derive(Clone, Debug)]
pub struct Nvcc {
    path: PathBuf,
}

impl Nvcc {
    /// Looks where [`find_tool`] does.
    pub fn find() -> Result<Self> {
        let path = find_tool("nvcc")
            .context("cannot find nvcc: put it on PATH, or name its folder in GPUSAFE_CUDA_BIN")?;
        Ok(Self { path })
    }

    /// `LD_LIBRARY_PATH`, followed by the folders of this toolkit's shared libraries.
    pub fn library_path(&self) -> Result<OsString> {
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let nvcc = self.path.canonicalize()?;
        let own =
            nvcc.ancestors().nth(2).into_iter().flat_map(|home| {
                ["lib64", "targets/x86_64-linux/lib"].map(|folder| home.join(folder))
            });
        let folders = env::split_paths(&inherited).chain(own);
        Ok(env::join_paths(folders.filter(|folder| folder.is_dir()))?)
    }

    /// Compiles `build`, unless it is up to date.
    pub fn build(&self, build: &Build) -> Result<()> {
        if build.is_fresh() {
            return Ok(());
        }
        let fingerprint = build.fingerprint()?;
        if let Some(folder) = build.output.parent() {
            fs::create_dir_all(folder)?;
        }
        // An interrupted compiler must not leave an old stamp beside half a program.
        fs::write(build.stamp(), "")?;
        let mut command = Command::new(&self.path);
        // conda's nvcc otherwise asks for conda's own host compiler.
        if env::var_os("NVCC_CCBIN").is_none() {
            command.args(["-ccbin", "g++"]);
        }
        command.args(&build.sources).args(build.all_flags());
        let outcome = process::run(command.arg("-o").arg(&build.output), COMPILE_LIMIT)?;
        ensure!(
            outcome.end == End::Exit(0),
            "nvcc ended with {}:\n{}{}",
            outcome.end,
            outcome.stdout,
            outcome.stderr
        );
        Ok(fs::write(build.stamp(), fingerprint)?)
    }
}

/// Looks for a program of the toolkit in `$GPUSAFE_CUDA_BIN`, on `PATH` and in its usual place.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let chosen = env::var_os("GPUSAFE_CUDA_BIN").map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    chosen
        .into_iter()
        .chain(env::split_paths(&path))
        .chain([PathBuf::from("/usr/local/cuda/bin")])
        .map(|folder| folder.join(name))
        .find(|tool| tool.is_file())
}

/// One run of the compiler.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Build {
    /// The file to make.
    pub output: PathBuf,
    /// The translation units.
    pub sources: Vec<PathBuf>,
    /// Flags beyond `-O2 -lineinfo` and [`ARCH`]. `-gencode` replaces the last two.
    pub flags: Vec<String>,
}

impl Build {
    /// Whether the output is a Python script, and so needs no making.
    pub fn is_script(&self) -> bool {
        self.output
            .extension()
            .is_some_and(|extension| extension == "py")
    }

    /// Whether the output was made from this code with these flags. Paths and times play no part,
    /// so a build folder can be copied to another machine.
    pub fn is_fresh(&self) -> bool {
        let stamp = fs::read_to_string(self.stamp());
        self.is_script()
            || self.output.is_file()
                && matches!((stamp, self.fingerprint()), (Ok(old), Ok(new)) if old == new)
    }

    /// The same program without PTX, in a file of its own. None if its flags are about the PTX.
    pub fn without_ptx(&self) -> Option<Self> {
        let mut flags = self.flags.clone();
        let has = |part| self.flags.iter().any(|flag| flag.contains(part));
        let picks_one_kind = has("code=sm_") != has("code=compute_");
        if self.is_script()
            || picks_one_kind
            || has("-arch=compute")
            || flags.contains(&"-G".into())
        {
            return None;
        }
        flags.retain(|flag| flag != "-gencode" && flag != "-lineinfo");
        let target = flags
            .extract_if(.., |flag| {
                flag.starts_with("-arch") || flag.starts_with("arch=")
            })
            .last();
        let sm = target.as_deref().unwrap_or(ARCH).rsplit('_').next()?;
        flags.extend(["-gencode".into(), format!("arch=compute_{sm},code=sm_{sm}")]);
        let mut output = self.output.clone().into_os_string();
        output.push("-machine-code");
        Some(Self {
            output: output.into(),
            sources: self.sources.clone(),
            flags,
        })
    }

    fn all_flags(&self) -> Vec<&str> {
        let own = self.flags.iter().map(String::as_str);
        let has = |prefix| own.clone().any(|flag| flag.starts_with(prefix));
        // `-lineinfo` puts a copy of the PTX into the machine code, so a build that picks its own
        // images must ask for it.
        let lines = (!has("-gencode")).then_some("-lineinfo");
        let target = (!has("-gencode") && !has("-arch")).then_some(ARCH);
        let plain = [Some("-O2"), lines, target].into_iter().flatten();
        plain.chain(own).collect()
    }

    fn stamp(&self) -> PathBuf {
        let mut name = self.output.clone().into_os_string();
        name.push(".stamp");
        name.into()
    }

    fn fingerprint(&self) -> Result<String> {
        let mut hasher = DefaultHasher::new();
        self.all_flags().hash(&mut hasher);
        let mut seen = BTreeSet::new();
        let mut pending = self.sources.clone();
        while let Some(file) = pending.pop() {
            let text = fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            if !seen.insert(file.canonicalize()?) {
                continue;
            }
            // Comment lines count only through the numbers of the other lines, so that rewording
            // an expectation costs no build.
            for (number, line) in text.lines().enumerate() {
                if !line.is_empty() && !line.starts_with("//") {
                    (number, line).hash(&mut hasher);
                }
                let header = quoted_include(line).map(|name| file.with_file_name(name));
                pending.extend(header.filter(|header| header.is_file()));
            }
        }
        Ok(format!("{:016x}\n", hasher.finish()))
    }
}

fn quoted_include(line: &str) -> Option<&str> {
    Some(line.strip_prefix("#include \"")?.split_once('"')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fingerprint(source: &str, header: &str, flags: &[&str]) -> String {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.cu"), source).unwrap();
        fs::write(folder.path().join("a.cuh"), header).unwrap();
        let build = Build {
            output: folder.path().join("a"),
            sources: vec![folder.path().join("a.cu")],
            flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
        };
        build.fingerprint().unwrap()
    }

    #[test]
    fn only_code_line_numbers_headers_and_flags_force_a_build() {
        let source = "// one\n#include \"a.cuh\"\n";
        let base = fingerprint(source, "int a;", &[]);
        let reworded = source.replace("one", "two");
        assert_eq!(base, fingerprint(&reworded, "int a;", &[]));
        assert_ne!(base, fingerprint(&format!("\n{source}"), "int a;", &[]));
        assert_ne!(base, fingerprint(source, "int b;", &[]));
        assert_ne!(base, fingerprint(source, "int a;", &["-G"]));
    }

    #[test]
    fn a_build_with_both_kinds_of_code_keeps_its_target_without_ptx() {
        let without_ptx = |flags: &str| {
            let build = Build {
                output: PathBuf::new(),
                sources: Vec::new(),
                flags: flags.split(' ').map(str::to_owned).collect(),
            };
            build.without_ptx().map(|build| build.all_flags().join(" "))
        };
        let (machine, ptx) = (
            "-gencode arch=compute_90a,code=sm_90a",
            "-gencode arch=compute_90a,code=compute_90a",
        );
        for flags in [&format!("{machine} {ptx} -lineinfo"), "-arch=sm_90a"] {
            assert_eq!(without_ptx(flags), Some(format!("-O2 {machine}")));
        }
        assert_eq!([machine, ptx, "-G"].map(without_ptx), [None, None, None]);
    }

    #[test]
    fn a_target_in_the_flags_replaces_the_default() {
        let build = |flag: &str| Build {
            output: PathBuf::new(),
            sources: Vec::new(),
            flags: vec![flag.to_owned()],
        };
        assert!(build("-G").all_flags().contains(&ARCH));
        assert!(!build("-arch=sm_90a").all_flags().contains(&ARCH));
        assert_eq!(build("-gencode").all_flags(), ["-O2", "-gencode"]);
    }
}
