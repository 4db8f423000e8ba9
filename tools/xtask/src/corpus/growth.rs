//! Measures how the time and memory of `gpusafectl instrument` grow with its input.

use std::fs;
use std::mem::MaybeUninit;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Bench;
use super::sources::Sample;

/// How often a kernel of about 20 kB is repeated. The first makes a module of the usual size.
const COPIES: [usize; 3] = [10, 100, 1000];

/// Prints a table for Triton's matmul, repeated as many kernels and within one kernel.
pub(super) fn measure(bench: &Bench) -> Result<()> {
    let cubin = Sample::triton("matmul", 90)?.image(bench)?;
    let ptx = fs::read_to_string(cubin.with_extension("ptx"))?;
    let kernel = Kernel::new(&ptx).context("Triton's PTX has an unknown form")?;
    println!("| Input | MB of PTX | CPU seconds | Peak MB |\n|---|---|---|---|");
    // Small inputs come first, since the peak of a child is at least that of its parent.
    for copies in COPIES {
        for (shape, write) in [
            ("kernels", Kernel::many as fn(&Kernel, usize) -> String),
            ("copies in one kernel", Kernel::long),
        ] {
            let (file, text) = (bench.scratch.join("grown.ptx"), write(&kernel, copies));
            fs::write(&file, &text)?;
            let megabytes = text.len() as f64 / 1e6;
            drop(text);
            let (seconds, peak) = cost(Command::new(&bench.ctl).arg("instrument").arg(file))?;
            println!(
                "| {copies} {shape} | {megabytes:.1} | {seconds:.1} | {} |",
                peak / 1_000_000
            );
        }
    }
    Ok(())
}

/// The parts of a module with one kernel, without comments and line numbers.
struct Kernel {
    header: String,
    signature: String,
    body: String,
}

impl Kernel {
    fn new(ptx: &str) -> Option<Self> {
        let is_code = |line: &&str| {
            !["//", ".loc"]
                .iter()
                .any(|start| line.trim_start().starts_with(start))
        };
        let (code, _) = ptx.split_once(".file")?;
        let code: String = code.split_inclusive('\n').filter(is_code).collect();
        let (header, kernel) = code.split_at(code.find(".visible .entry")?);
        let (signature, body) = kernel.split_at(kernel.find('{')?);
        Some(Self {
            header: header.into(),
            signature: signature.into(),
            body: body.into(),
        })
    }

    fn many(&self, copies: usize) -> String {
        let kernel = [&*self.signature, &self.body].concat();
        let renamed =
            (0..copies).map(|copy| kernel.replace("matmul_kernel", &format!("copy{copy}")));
        self.header.clone() + &renamed.collect::<String>()
    }

    /// Braces keep the registers and labels of each copy apart.
    fn long(&self, copies: usize) -> String {
        let bodies = self.body.replace("ret;", "").repeat(copies);
        format!("{}{}{{\n{bodies}ret;\n}}\n", self.header, self.signature)
    }
}

/// The processor seconds and the peak bytes of a command.
fn cost(command: &mut Command) -> Result<(f64, i64)> {
    let child = command.stdout(Stdio::null()).spawn()?.id().try_into()?;
    let (mut status, mut usage) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: both pointers are to live values, and all zeros are a valid `rusage`.
    let (waited, usage) = unsafe {
        (
            libc::wait4(child, &mut status, 0, usage.as_mut_ptr()),
            usage.assume_init(),
        )
    };
    ensure!(waited == child && status == 0, "{command:?} failed");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((
        seconds(usage.ru_utime) + seconds(usage.ru_stime),
        usage.ru_maxrss * 1024,
    ))
}
