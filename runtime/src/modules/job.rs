//! Runs one piece of compiling, unless the cache has its result.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Modules;
use super::key::{Key, build_id};
use crate::process;

/// For the analyses and the driver's compiler, which recurse. The program's thread may have little.
const STACK_BYTES: usize = 64 << 20;
/// When the user is told what the program is waiting for.
const NOTICE_AFTER: Duration = Duration::from_secs(2);
/// The most characters of a kernel's name in that line.
const MAX_NAME_CHARS: usize = 120;

/// Why code gets no checks in its PTX.
#[derive(Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// It would be the same next time, so the cache keeps it.
    Settled(String),
    /// It may pass, as when memory was short.
    Failed(String),
}

impl<E: std::error::Error> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Settled(error.to_string())
    }
}

/// What is being compiled, by the mangled name of a kernel.
#[derive(Clone)]
pub enum Subject {
    Kernel(String),
    /// The whole module of that kernel, if one is known.
    Module(Option<String>),
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (prefix, name) = match self {
            Self::Kernel(name) => ("", name),
            Self::Module(Some(name)) => ("the module of ", name),
            Self::Module(None) => return f.write_str("a module"),
        };
        let name = gpusafe_report::escape(&gpusafe_report::demangle(name));
        let more = name.chars().nth(MAX_NAME_CHARS).map_or("", |_| "...");
        write!(f, "{prefix}{name:.MAX_NAME_CHARS$}{more}")
    }
}

/// Tells the user what is being compiled, if it is not dropped soon.
pub struct Notice(mpsc::Sender<Subject>);

impl Notice {
    fn new(mut subject: Subject) -> Self {
        let (sender, receiver) = mpsc::channel();
        let deadline = Instant::now() + NOTICE_AFTER;
        let _ = process::spawn("gpusafe-notice", move || {
            loop {
                match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                    Ok(better) => subject = better,
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => break,
                }
            }
            if let Some(process) = process::PROCESS.get() {
                let line = format!("compiling checks for {subject}; later runs use the cache");
                process.warn(line);
            }
        });
        Self(sender)
    }

    /// Says more exactly what is being compiled.
    pub fn rename(&self, subject: Subject) {
        let _ = self.0.send(subject);
    }
}

/// Runs `work` with room on the stack, and turns a panic into a refusal.
pub fn contain<T>(work: impl FnOnce() -> Result<T, Refusal>) -> Result<T, Refusal> {
    let run = AssertUnwindSafe(|| gpusafe_report::with_stack(STACK_BYTES, work));
    let failed = || Refusal::Failed("gpusafe failed on its PTX; please report this".into());
    catch_unwind(run).unwrap_or_else(|_| Err(failed()))
}

/// What the cache has under `key`, or else what `make` gives.
pub fn cached<T: Serialize + DeserializeOwned>(
    modules: &Modules,
    key: Key,
    subject: impl FnOnce() -> Subject,
    make: impl FnOnce(&Notice) -> Result<T, Refusal>,
) -> Result<T, String> {
    let not_cached = |error| {
        modules.process.note(format!(
            "compiled modules are not cached: {error}; choose a folder with --cache-dir"
        ))
    };
    let cache = modules.cache.as_ref().and_then(|cache| {
        let id = build_id().ok_or_else(|| std::io::Error::other("libgpusafe.so has no build ID"));
        id.and_then(|_| cache.open()).map_err(not_cached).ok()
    });
    let stored = || postcard::from_bytes::<Result<T, Refusal>>(&cache?.read(&key.0)?).ok();
    let outcome = stored().unwrap_or_else(|| {
        let notice = Notice::new(subject());
        let _turn = cache.and_then(|cache| cache.turn(&key.0));
        stored().unwrap_or_else(|| {
            let start = Instant::now();
            let outcome = contain(|| make(&notice));
            tracing::debug!("built {:016x} in {:?}", key.tag(), start.elapsed());
            if let Some(cache) = cache.filter(|_| !matches!(outcome, Err(Refusal::Failed(_))))
                && let Ok(bytes) = postcard::to_stdvec(&outcome)
                && let Err(error) = cache.write(&key.0, &bytes)
            {
                not_cached(error);
            }
            outcome
        })
    });
    outcome.map_err(|(Refusal::Settled(why) | Refusal::Failed(why))| why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_a_failure_that_the_cache_does_not_keep() {
        let outcome = contain::<()>(|| panic!("out of memory, say"));
        assert!(matches!(outcome, Err(Refusal::Failed(_))), "{outcome:?}");
    }

    #[test]
    fn a_subject_is_one_short_line() {
        let module = Subject::Module(Some("_Z4fillPi".into()));
        assert_eq!(module.to_string(), "the module of fill(int*)");
        let long = Subject::Kernel(format!("a\n{}", "b".repeat(500))).to_string();
        assert!(
            long.len() == MAX_NAME_CHARS + 3 && !long.contains('\n'),
            "{long}"
        );
    }
}
