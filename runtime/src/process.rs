//! What every part needs of the process: its options, its output, its threads and its end.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpusafe_mmu::Link;
use gpusafe_options::{Mode, Options, Switch};
use gpusafe_report::{Reporter, without_sigpipe};
use parking_lot::Mutex;

static ACTIVE: AtomicBool = AtomicBool::new(false);

/// Where the program's calls find one part of the runtime.
pub struct Part<T>(OnceLock<T>);

impl<T> Part<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn set(&'static self, part: T) -> &'static T {
        self.0.get_or_init(|| part)
    }

    /// The part, once all have started. A forked child, which cannot use CUDA, has none.
    #[inline]
    pub fn get(&'static self) -> Option<&'static T> {
        ACTIVE.load(Ordering::Acquire).then(|| self.0.get())?
    }
}

/// Lets the program's calls reach the parts, or no longer.
pub fn set_active(active: bool) {
    ACTIVE.store(active, Ordering::Release);
}

pub static PROCESS: Part<Process> = Part::new();

pub struct Process {
    pub options: Options,
    pub reporter: Mutex<Reporter>,
    /// What leads to the daemon's worker, on a machine that has the service.
    pub link: Option<Link>,
    notes: Mutex<BTreeSet<String>>,
    exiting: AtomicBool,
}

impl Process {
    pub fn new(options: Options, reporter: Reporter, link: Option<Link>) -> Self {
        Self {
            options,
            reporter: Mutex::new(reporter),
            link,
            notes: Mutex::default(),
            exiting: AtomicBool::new(false),
        }
    }

    pub fn checks_kernels(&self) -> bool {
        self.options.mode == Mode::Full
    }

    pub fn is_exiting(&self) -> bool {
        self.exiting.load(Ordering::Relaxed)
    }

    pub fn begin_exit(&self) {
        self.exiting.store(true, Ordering::Relaxed);
    }

    /// Tells the user at once.
    pub fn warn(&self, message: impl Display) {
        self.reporter.lock().warn(message);
    }

    /// Tells the user, in the summary, of a limit to the protection.
    pub fn note(&self, note: String) {
        self.add_note(note);
    }

    /// Likewise, and at once, of protection that is lost just now.
    pub fn shortfall(&self, note: String) {
        if self.add_note(note.clone()) {
            self.warn(note);
        }
    }

    /// False if it is not new, or there are too many.
    fn add_note(&self, note: String) -> bool {
        const MAX_NOTES: usize = 32;
        let mut notes = self.notes.lock();
        notes.len() < MAX_NOTES && notes.insert(note)
    }

    /// Takes back a note that has stopped being true.
    pub fn retract(&self, note: &str) {
        self.notes.lock().remove(note);
    }

    pub fn notes(&self) -> BTreeSet<String> {
        self.notes.lock().clone()
    }
}

/// Whether the user asked for gpusafe. A bad value counts, so that the start can complain.
pub fn wanted() -> bool {
    static WANTED: OnceLock<bool> = OnceLock::new();
    // SAFETY: no preconditions. A setuid program must not obey its caller's variables.
    *WANTED.get_or_init(|| unsafe { libc::getauxval(libc::AT_SECURE) } == 0 && !matches!(Switch::from_env(), Ok(Switch::Off)))
}

/// Lets the daemon's worker go, so that the GPU memory is free by the time the process has ended.
pub fn leave_service() {
    if let Some(link) = PROCESS.get().and_then(|process| process.link.as_ref()) {
        link.detach();
    }
}

/// Writes the program's buffered output, if that cannot block.
pub fn flush_stdout() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
        fn ftrylockfile(file: *mut libc::FILE) -> c_int;
        fn funlockfile(file: *mut libc::FILE);
    }
    // SAFETY: `stdout` is libc's, and is flushed only under its lock.
    unsafe {
        if ftrylockfile(stdout) == 0 {
            without_sigpipe(|| libc::fflush(stdout));
            funlockfile(stdout);
        }
    }
}

/// Ends the process at once.
pub fn terminate(status: u8) -> ! {
    leave_service();
    flush_stdout();
    // SAFETY: no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Starts a thread that none of the program's signals is delivered to.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned());
    without_signals(|| thread.spawn(work)).map(drop)
}

/// Runs `start` with all signals blocked, as they stay in the thread that it starts.
pub fn without_signals<T>(start: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    use nix::sys::signal::{SigSet, SigmaskHow};
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = start();
    before.thread_set_mask()?;
    thread
}
