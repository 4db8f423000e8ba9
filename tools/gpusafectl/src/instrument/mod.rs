//! `gpusafectl instrument`: adds the checks offline, and tells how each kernel fares.

mod machine_code;

use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use gpusafe_container::{self as container, Cubin, Embedded, Fatbin, Kind, MAX_IMAGE_BYTES};
use gpusafe_plan::Counts;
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
    /// Write the instrumented PTX here; further modules go to OUT.2.ptx and so on, and each kernel
    /// without PTX to a .cubin
    #[arg(short, long, value_name = "OUT.ptx")]
    output: Option<PathBuf>,
    /// Take the code that this GPU would run, such as sm_90 [default: the newest PTX, else the
    /// newest machine code that can be checked]
    #[arg(long, value_name = "sm_XX", value_parser = parse_arch)]
    arch: Option<u32>,
    /// Take only these of the file's modules, counted from 1
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    modules: Vec<u64>,
    /// Write the checks that a run with this option would get
    #[arg(long, value_name = "ACTION", default_value = "stop", value_parser = ["stop", "continue"])]
    on_error: String,
}

/// A kernel in [`table`].
pub struct Row {
    name: String,
    counts: Counts,
    unchecked_reason: Option<String>,
}

impl From<&KernelPlan> for Row {
    fn from(plan: &KernelPlan) -> Self {
        Self {
            name: plan.name.clone(),
            counts: plan.counts,
            unchecked_reason: plan.unchecked_reason.clone(),
        }
    }
}

/// What became of a module.
struct Module {
    /// What the checks went into.
    source: String,
    kernels: Vec<Row>,
    /// The checked code, each file with its extension.
    files: Vec<(&'static str, Vec<u8>)>,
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

    let (mut done, mut written, mut first_failure) = (0, 0, None);
    let is_wanted = |(number, _): &(u64, _)| wanted.is_empty() || wanted.contains(number);
    for (number, embedded) in (1..).zip(&images).filter(is_wanted) {
        let halt = arguments.on_error == "stop";
        let outcome = from_ptx(embedded, number, arguments.arch, halt).or_else(|without_ptx| {
            machine_code::checked(embedded, arguments.arch, halt).unwrap_or(Err(without_ptx))
        });
        let module = match outcome {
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
        let mut title = format!(
            "module {number}: {} in {}",
            counted(module.kernels.len() as u64, "kernel"),
            module.source
        );
        if let Some(output) = &arguments.output {
            let mut paths = Vec::new();
            for (extension, contents) in &module.files {
                written += 1;
                let path = numbered(output, written, extension);
                fs::write(&path, contents)
                    .with_context(|| format!("cannot write {}", path.display()))?;
                paths.push(path.display().to_string());
            }
            if !paths.is_empty() {
                write!(title, ", written to {}", paths.join(", "))?;
            }
        }
        crate::print(&format!("{}\n{}\n", escape(&title), table(module.kernels)))?;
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

fn from_ptx(embedded: &Embedded<'_>, number: u64, arch: Option<u32>, halt: bool) -> Result<Module> {
    let (module, bytes) = checked(embedded, number, arch, halt)?;
    Ok(Module {
        source: format!("{bytes} bytes of PTX"),
        kernels: module.plan.kernels.iter().map(Row::from).collect(),
        files: vec![("ptx", module.ptx.into())],
    })
}

/// `out.ptx` for the first file, and `out.2.ptx` or `out.2.cubin` for the second.
fn numbered(output: &Path, number: u64, extension: &str) -> PathBuf {
    match (number, extension) {
        (1, "ptx") => output.to_owned(),
        (1, _) => output.with_extension(extension),
        _ => output.with_extension(format!("{number}.{extension}")),
    }
}

/// A row of counts for each kernel.
pub fn table(kernels: impl IntoIterator<Item = Row>) -> String {
    let header =
        ["checked", "hoisted", "safe", "unchecked", "provable"].map(|name| format!("{name:>10}"));
    let mut table = header.concat() + "  kernel\n";
    for Row {
        name,
        counts,
        unchecked_reason,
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
            escape(&(demangle(&name) + &remark.unwrap_or_default()))
        );
    }
    table
}
