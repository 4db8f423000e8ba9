//! `gpusafectl instrument`: adds the checks offline, and tells how each kernel fares.

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpusafe_container::{self as container, Cubin, Embedded, Fatbin, Kind, MAX_IMAGE_BYTES};
use gpusafe_ptx::{Instrumented, KernelPlan, Options};
use gpusafe_report::{counted, demangle, escape};
use gpusafe_uapi::device::DEFAULT_METADATA_ADDRESS;

/// What the columns of [`table`] count.
pub const LEGEND: &str = "\
Memory instructions are checked where they stand, hoisted (tested once before their loop), safe
for every launch, or unchecked. Provable ones need no check if the arguments of a launch allow.
";

#[derive(clap::Args)]
pub struct Arguments {
    /// PTX, a fatbin, a cubin, or an executable, library or object file built by nvcc
    file: PathBuf,
    /// Write the instrumented PTX here; further modules go to OUT.2.ptx and so on
    #[arg(short, long, value_name = "OUT.ptx")]
    output: Option<PathBuf>,
    /// Take the code that this GPU would run, such as sm_90 [default: the newest PTX]
    #[arg(long, value_name = "sm_XX", value_parser = parse_arch)]
    arch: Option<u32>,
    /// Take only these of the file's modules, counted from 1
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    modules: Vec<u64>,
    /// Write the checks that a run with this option would get
    #[arg(long, value_name = "ACTION", default_value = "stop", value_parser = ["stop", "continue"])]
    on_error: String,
}

fn parse_arch(text: &str) -> Result<u32, &'static str> {
    let number = text.trim_start_matches("sm_").trim_end_matches(['a', 'f']);
    number.parse().map_err(|_| "expected a name such as sm_90")
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let name = arguments.file.display();
    let bytes = read(&arguments.file).with_context(|| format!("cannot read {name}"))?;
    crate::closed::refuse(&arguments.file, &bytes)?;
    let mut images = container::embedded(&bytes).with_context(|| name.to_string())?;
    if images.len() > 1 {
        images.retain(|embedded| !is_empty(embedded));
    }

    let (wanted, count) = (&arguments.modules, images.len() as u64);
    if let Some(number) = wanted.iter().find(|number| !(1..=count).contains(number)) {
        bail!(
            "{name} has no module {number}, but {}",
            counted(count, "module")
        );
    }

    let (mut done, mut first_failure) = (0, None);
    let is_wanted = |(number, _): &(u64, _)| wanted.is_empty() || wanted.contains(number);
    for (number, embedded) in (1..).zip(&images).filter(is_wanted) {
        let halt = arguments.on_error == "stop";
        let (module, ptx_bytes) = match checked(embedded, number, arguments.arch, halt) {
            Ok(module) => module,
            Err(error) => {
                if images.len() > 1 {
                    let reason = escape(&format!("{error:#}"));
                    crate::print(&format!(
                        "module {number} is not instrumented: {reason}\n\n"
                    ))?;
                }
                first_failure.get_or_insert(error);
                continue;
            }
        };
        done += 1;
        let kernels = &module.plan.kernels;
        let mut title = format!(
            "module {number}: {} in {ptx_bytes} bytes of PTX",
            counted(kernels.len() as u64, "kernel")
        );
        if let Some(output) = &arguments.output {
            let path = numbered(output, done);
            fs::write(&path, &module.ptx)
                .with_context(|| format!("cannot write {}", path.display()))?;
            write!(title, ", written to {}", path.display())?;
        }
        crate::print(&format!("{}\n{}\n", escape(&title), table(kernels)))?;
    }
    if done == 0 {
        let cause = first_failure.unwrap_or_else(|| anyhow!("it holds no CUDA code"));
        return Err(cause.context(name.to_string()));
    }
    crate::print(LEGEND)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path)?;
    let (metadata, limit) = (file.metadata()?, MAX_IMAGE_BYTES as u64);
    let too_large = || format!("it is larger than the limit of {} GiB", limit >> 30);
    ensure!(metadata.len() <= limit, too_large());
    ensure!(!metadata.file_type().is_char_device(), "it is a device");
    let mut bytes = Vec::new();
    ensure!(
        file.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit,
        too_large()
    );
    Ok(bytes)
}

/// nvcc links an image with no code at all into every program.
fn is_empty(embedded: &Embedded<'_>) -> bool {
    let has_no_kernel = |entry: &container::Entry<'_>| {
        let kernels = entry
            .contents()
            .and_then(|bytes| Cubin::parse(&bytes)?.kernels());
        kernels.is_ok_and(|kernels| kernels.is_empty())
    };
    Fatbin::parse(embedded.image).is_ok_and(|Fatbin { entries, .. }| {
        entries.iter().all(|entry| entry.kind == Kind::Cubin) && entries.iter().all(has_no_kernel)
    })
}

/// The checked form of an image. `number` keeps apart the symbols added to modules of one file.
pub fn instrument(embedded: &Embedded<'_>, number: u64, arch: Option<u32>) -> Result<Instrumented> {
    checked(embedded, number, arch, true).map(|(module, _)| module)
}

/// The same for either kind of cold path, with the length of the original PTX.
fn checked(
    embedded: &Embedded<'_>,
    number: u64,
    arch: Option<u32>,
    halt: bool,
) -> Result<(Instrumented, usize)> {
    let selected = container::select(embedded.image, arch)?;
    crate::closed::refuse_module(&selected.ptx)?;
    let options = Options {
        metadata_address: DEFAULT_METADATA_ADDRESS,
        tag: number,
        halt,
        relocatable: embedded.unit || selected.options.relocatable,
        registers: selected.registers,
        ..Options::default()
    };
    Ok((
        gpusafe_ptx::instrument(&selected.ptx, &options)?,
        selected.ptx.len(),
    ))
}

/// `out.ptx` for the first module, `out.2.ptx` for the second.
fn numbered(output: &Path, number: u64) -> PathBuf {
    match number {
        1 => output.to_owned(),
        _ => output.with_extension(format!("{number}.ptx")),
    }
}

/// A row of counts for each kernel.
pub fn table(kernels: &[KernelPlan]) -> String {
    let header =
        ["checked", "hoisted", "safe", "unchecked", "provable"].map(|name| format!("{name:>10}"));
    let mut table = header.concat() + "  kernel\n";
    for KernelPlan {
        name,
        counts,
        unchecked_reason,
        ..
    } in kernels
    {
        let cells = [
            counts.checked,
            counts.hoisted,
            counts.safe,
            counts.unchecked,
            counts.provable,
        ];
        let remark = unchecked_reason
            .as_ref()
            .map(|reason| format!(" (no checks: {reason})"));
        table += &cells.map(|count| format!("{count:10}")).concat();
        table += &format!(
            "  {}\n",
            escape(&(demangle(name) + &remark.unwrap_or_default()))
        );
    }
    table
}
