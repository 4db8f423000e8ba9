//! The way from a finding to the user, inside one process.

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::output::Output;
use crate::spool::Member;
use crate::transcript::Transcript;
use crate::{Activity, Config, Error, Finding, Kind, Summary, Suppressions};

/// Where the launchers of distributed jobs put the rank of a process.
const RANK_VARIABLES: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"];

/// Suppresses, folds and prints the findings of a process, and hands them to `gpusafectl run`.
///
/// In the child of a `fork` it starts afresh.
pub struct Reporter {
    output: Output,
    suppressions: Suppressions,
    transcript: Transcript,
    rank: Option<u32>,
    state: State,
}

/// What became of a finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is new.
    Reported(FindingId),
    /// It was folded into an earlier one.
    Repeated(FindingId),
    /// A suppression matches it, and the program should go on.
    Suppressed,
}

/// Names a finding of one [`Reporter`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FindingId(usize);

struct State {
    pid: u32,
    spool: Option<Member>,
    seen: HashMap<u64, FindingId>,
    /// The findings within the print limit, by id.
    printed: Vec<Finding>,
    summary: Summary,
    /// The exit status, once the summary is out.
    concluded: Option<Option<u8>>,
}

impl State {
    fn new(config: &Config) -> Self {
        Self {
            pid: std::process::id(),
            // A process that cannot reach the spool, or has outlived it, reports by itself.
            spool: config
                .spool
                .as_ref()
                .and_then(|folder| Member::join(folder).ok()),
            seen: HashMap::new(),
            printed: Vec::new(),
            summary: Summary {
                processes: 1,
                incomplete: 1,
                ..Summary::default()
            },
            concluded: None,
        }
    }
}

impl Reporter {
    /// Reads the suppressions, opens the log, and counts this process as one that uses CUDA.
    pub fn new(config: Config) -> Result<Self, Error> {
        let suppressions = Suppressions::load(&config.suppressions)?;
        let output = Output { config };
        if output.config.spool.is_none() {
            output.prepare(false)?;
        }
        let mut reporter = Self {
            state: State::new(&output.config),
            rank: RANK_VARIABLES
                .iter()
                .find_map(|name| std::env::var(name).ok()?.parse().ok()),
            output,
            suppressions,
            transcript: Transcript::from_env(),
        };
        reporter.publish();
        Ok(reporter)
    }

    /// Takes in a finding. When this returns, the finding survives the death of the process.
    pub fn report(&mut self, mut finding: Finding) -> Verdict {
        self.follow_fork();
        finding.drop_host_stubs();
        let state = &mut self.state;
        (finding.pid, finding.time_ms, finding.rank) = (state.pid, now_ms(), self.rank);
        let fresh = FindingId(state.seen.len());
        if self.suppressions.matches(&finding) {
            self.repeat(Verdict::Suppressed, finding.count);
            return Verdict::Suppressed;
        }
        let id = *state.seen.entry(finding.identity()).or_insert(fresh);
        if id != fresh {
            if let Some(first) = state
                .printed
                .get_mut(id.0)
                .filter(|first| first.kind == Kind::Leak)
            {
                first.size = first
                    .size
                    .map(|size| size.saturating_add(finding.size.unwrap_or(0)));
            }
            self.transcript.add_repeat(&finding);
            self.repeat(Verdict::Repeated(id), finding.count);
            return Verdict::Repeated(id);
        }

        state.summary.findings += 1;
        if finding.kind != Kind::Leak {
            state.summary.repeats += finding.count.saturating_sub(1);
        }
        let limit = self.output.config.print_limit;
        if limit != 0 && state.summary.findings > limit {
            self.transcript.add_repeat(&finding);
            state.summary.unprinted += 1;
            return Verdict::Reported(id);
        }
        state.spool.take_if(|spool| spool.add(&finding).is_err());
        state.printed.push(finding.clone());
        self.publish();
        self.transcript.add(&finding);
        self.output.finding(&finding);
        Verdict::Reported(id)
    }

    /// A finding as it was printed, unless it came after the print limit.
    pub fn printed(&self, id: FindingId) -> Option<&Finding> {
        self.state.printed.get(id.0)
    }

    /// Counts `times` more occurrences of the finding that got `verdict`.
    pub fn repeat(&mut self, verdict: Verdict, times: u64) {
        let State {
            summary, printed, ..
        } = &mut self.state;
        let add = |count: &mut u64| *count = count.saturating_add(times);
        match verdict {
            Verdict::Suppressed => add(&mut summary.suppressed),
            Verdict::Reported(id) | Verdict::Repeated(id) => {
                add(&mut summary.repeats);
                if let Some(finding) = printed.get_mut(id.0) {
                    add(&mut finding.count);
                    self.transcript.add_repeat(finding);
                }
            }
        }
    }

    /// Tells the user of a problem that is not a finding.
    pub fn warn(&self, message: impl std::fmt::Display) {
        self.output.warning(message.to_string());
    }

    /// Records what the process has done so far, in case it never gets to [`Reporter::finish`].
    pub fn checkpoint(&mut self, activity: &Activity) {
        self.follow_fork();
        self.state.summary.activity.clone_from(activity);
        self.publish();
    }

    /// Ends the report, and gives the status that the process must exit with, if not its own.
    ///
    /// The summary is printed only once, and only if `gpusafectl run` will not print it.
    pub fn finish(&mut self, activity: &Activity) -> Option<u8> {
        // A child that only inherited the reporter has nothing to sum up.
        if self.state.pid != std::process::id() {
            return None;
        }
        self.state.summary.incomplete = 0;
        self.checkpoint(activity);
        let State {
            spool,
            printed,
            summary,
            concluded,
            ..
        } = &mut self.state;
        let of_run = match spool {
            Some(_) => None,
            None => {
                *concluded.get_or_insert_with(|| self.output.conclude(printed, summary.clone()))
            }
        };
        self.output.status(summary).or(of_run)
    }

    fn follow_fork(&mut self) {
        if self.state.pid != std::process::id() {
            self.state = State::new(&self.output.config);
        }
    }

    fn publish(&mut self) {
        let State {
            spool,
            printed,
            summary,
            concluded,
            ..
        } = &mut self.state;
        spool.take_if(|spool| spool.publish(summary, printed).is_err());
        if spool.is_none() && concluded.is_none() {
            self.output.progress(printed, summary);
        }
    }
}

fn now_ms() -> u64 {
    let elapsed = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(u64::MAX)
}
