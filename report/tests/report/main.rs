//! The reporter, seen through the files that it writes.

mod compatibility;
mod formats;
mod reporting;
mod suppressions;
mod xid;

use gpusafe_report::*;

const BASE: u64 = 0x0a06_0729_a000;

fn stack(function: &str, line: u32) -> Vec<Frame> {
    vec![Frame {
        function: Some(function.into()),
        file: Some("scale.cu".into()),
        line: Some(line),
        module: Some("/bin/app".into()),
        offset: 0x1234,
    }]
}

fn site(kernel: &str, line: u32) -> KernelSite {
    KernelSite {
        kernel: Name::new(kernel),
        function: None,
        lines: vec![SourceLine {
            file: "scale.cu".into(),
            line,
        }],
        offset: None,
        thread: Some([232, 0, 0]),
        block: Some([3, 0, 0]),
    }
}

/// A write just past a 4000-byte allocation.
fn overflow(line: u32) -> Finding {
    Finding {
        operation: Some(Operation::Write),
        size: Some(4),
        space: Some(Space::Global),
        address: Some(BASE + 4000),
        origin: Origin::Kernel(site("_Z5scalePfi", line)),
        object: Some(Object {
            base: BASE,
            size: 4000,
            allocated: stack("prepare()", 31),
            ..Object::default()
        }),
        stack: stack("main", 35),
        ..Finding::new(Kind::OutOfBounds, Detector::ExactCheck)
    }
}

/// A fault in the page after that allocation, while `kernels` ran.
fn fault(kernels: &[&str]) -> Finding {
    let launch = |kernel: &&str| Launch {
        was_given: false,
        kernel: Name::new(kernel),
        stack: stack("main", 35),
    };
    Finding {
        detector: Detector::GuardPage,
        size: None,
        address: Some(BASE + 4096),
        origin: Origin::Candidates {
            launches: kernels.iter().map(launch).collect(),
        },
        stack: Vec::new(),
        ..overflow(0)
    }
}

/// What `act` makes a reporter write, with `PID` for the process id and without times.
fn log_of(config: Config, act: impl FnOnce(&mut Reporter)) -> String {
    let folder = tempfile::tempdir().unwrap();
    let log_file = Some(folder.path().join("logs/100%%.%p"));
    act(&mut Reporter::new(Config { log_file, ..config }).unwrap());
    let pid = std::process::id();
    let log = std::fs::read_to_string(folder.path().join(format!("logs/100%.{pid}")));
    let log = log.unwrap().replace(&format!("=={pid}=="), "==PID==");
    let is_time = |line: &str| {
        let time = line.trim().strip_prefix("found at ");
        time.is_some_and(|time| humantime::parse_rfc3339(time).is_ok())
    };
    let (times, rest): (Vec<_>, Vec<_>) = log.split_inclusive('\n').partition(|line| is_time(line));
    assert_eq!(times.len(), log.matches("==PID== ERROR: ").count());
    rest.concat()
}

fn in_format(format: Format) -> Config {
    Config {
        format,
        ..Config::default()
    }
}

/// `activity` with `launches` more of `kernel`, which were checked by their operands.
fn with_operands(mut activity: Activity, kernel: &str, launches: u64) -> Activity {
    activity.kernels.entry(kernel.into()).or_default().operands += launches;
    activity
}

fn activity(kernels: &[(&str, [u64; 4])]) -> Activity {
    let coverage = |&(name, [proved, exact, partial, guarded]): &(&str, [u64; 4])| {
        let reason = (partial + guarded > 0).then(|| "no PTX".to_owned());
        let coverage = KernelCoverage {
            proved,
            exact,
            partial,
            guarded,
            reason,
            ..KernelCoverage::default()
        };
        (name.to_owned(), coverage)
    };
    Activity {
        kernels: kernels.iter().map(coverage).collect(),
        ..Activity::default()
    }
}
