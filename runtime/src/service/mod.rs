//! This process as a client of gpusafed. Without a daemon it is protected just the same.

mod connect;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gpusafe_mmu::{AddressSpace, Allocator, Bar, Driver, DriverError, Link, Policy};
use gpusafe_options::Options;
use gpusafe_report::{Finding, KernelCoverage, Origin};
use gpusafe_uapi::protocol::{self, Activity, Client, Hello, MAX_MESSAGE_BYTES, Op};
use parking_lot::Mutex;

use crate::cuda::vmm::DriverVmm;
use crate::cuda::{self, device_attribute};
use crate::process::{self, Process};
use connect::Route;

/// How often the daemon is told of the launches, or looked for.
const TICK: Duration = Duration::from_millis(500);
/// How long a refusal is taken to stand.
const AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// Findings kept while the daemon is away.
const MAX_UNSENT: usize = 100;

pub struct Service {
    pub link: Link,
    route: Route,
    hello: Hello,
    /// What the worker edits. Under MPS it is not this process's to give.
    uvm: Option<AddressSpace>,
    /// Why the first attempt to attach failed.
    absence: Option<protocol::Error>,
    unsent: Mutex<VecDeque<String>>,
}

/// Makes the allocator, with a daemon behind it if there is one. Its policy may change the mode.
pub fn start(options: &mut Options) -> (Allocator<DriverVmm>, Option<Service>) {
    let mps = cuda::attribute(0, device_attribute::MPS_ENABLED) == Ok(1);
    let remote = Route::find(options.socket.as_deref()).map(|route| (route, Link::default()));
    let mut allocator = match &remote {
        None => Allocator::new(DriverVmm, Policy::default()),
        Some((_, link)) => Allocator::linked(DriverVmm, Policy::default(), link, || {
            Ok(Box::new(Driver::for_this_process()?))
        }),
    };
    allocator.use_aperture(Box::<Bar>::default());
    if mps {
        allocator.fall_back(DriverError::Mps);
    }
    let service = remote.map(|(route, link)| {
        let mut service = Service {
            link,
            route,
            hello: Hello {
                classes: allocator.owned_classes(),
                mode: options.mode_is_chosen.then_some(options.mode.into()),
            },
            uvm: AddressSpace::of_this_process().ok().filter(|_| !mps),
            absence: None,
            unsent: Mutex::default(),
        };
        match service.attach() {
            Ok(mode) => options.mode = mode.into(),
            Err(error) => service.absence = Some(error),
        }
        service
    });
    (allocator, service)
}

impl Service {
    /// Starts the thread that keeps the daemon up to date, and attaches again when it comes back.
    pub fn keep_in_touch(
        &'static self,
        process: &'static Process,
        activity: impl Fn() -> gpusafe_report::Activity + Send + 'static,
    ) {
        if let Some(error) = &self.absence {
            let socket = self.route.socket().display();
            process.note(format!(
                "started without gpusafed, protected in-process: {socket}: {error}"
            ));
        }
        let is_changed = |chosen| chosen != process.options.mode.into();
        if process.checks_kernels() && self.hello.mode.is_some_and(is_changed) {
            process.note("this server's policy raised the mode to full".into());
        }
        if let Err(error) = process::spawn("gpusafe-service", move || self.tend(process, activity))
        {
            process.note(format!("gpusafed is not told of launches: {error}"));
        }
    }

    /// Gives the mode that the policy wants.
    fn attach(&self) -> Result<protocol::Mode, protocol::Error> {
        let stream = self.route.connect(self.uvm.as_ref())?;
        let uvm = self.uvm.as_ref().map(AsFd::as_fd);
        let (client, welcome) = Client::greet(stream, &self.hello, uvm)?;
        self.link.attach(client, welcome.no_tables);
        Ok(welcome.mode)
    }

    fn tend(&self, process: &Process, activity: impl Fn() -> gpusafe_report::Activity) {
        let wait_after = |error: Option<&protocol::Error>| match error {
            Some(protocol::Error::Refused(_) | protocol::Error::Version(_)) => AFTER_REFUSAL,
            _ => Duration::ZERO,
        };
        let mut next_attempt = Instant::now() + wait_after(self.absence.as_ref());
        let mut told = None;
        while !process.is_exiting() {
            if self.link.is_attached() {
                self.send_findings(process);
                let activity = summarise(process, &activity());
                if told.replace(activity.clone()).as_ref() != Some(&activity) {
                    self.link.tell(Op::Activity(activity));
                }
            } else if Instant::now() >= next_attempt {
                let failure = self.attach().err();
                next_attempt = Instant::now() + TICK + wait_after(failure.as_ref());
                told = None;
                continue;
            }
            std::thread::sleep(TICK);
        }
    }

    /// What the summary should say about the daemon.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let loss = self.link.last_loss().map(|cause| {
            format!("lost gpusafed, and was protected in-process while it was away: {cause}")
        });
        let tables = self.link.no_tables().filter(|_| self.uvm.is_some());
        let tables = tables.map(|cause| format!("gpusafed cannot edit the page tables: {cause}"));
        loss.into_iter().chain(tables)
    }

    /// Has the daemon store `finding`, now or when it is back.
    pub fn record(&self, process: &Process, finding: &Finding) {
        let mut unsent = self.unsent.lock();
        if unsent.len() < MAX_UNSENT {
            unsent.extend(encode(finding));
        }
        drop(unsent);
        self.send_findings(process);
    }

    fn send_findings(&self, process: &Process) {
        let mut unsent = self.unsent.lock();
        while let Some(answer) =
            (unsent.front()).and_then(|json| self.link.ask(Op::Finding(json.clone())))
        {
            unsent.pop_front();
            if let Err(failure) = answer {
                process.note(format!("gpusafed did not store a finding: {failure}"));
            }
        }
    }
}

/// JSON that fits in a message: without stacks and names, if it must be.
fn encode(finding: &Finding) -> Option<String> {
    let fitting = |finding: &Finding| {
        let json = serde_json::to_string(finding).ok();
        json.filter(|json| json.len() <= MAX_MESSAGE_BYTES / 2)
    };
    fitting(finding).or_else(|| {
        let mut brief = finding.clone();
        (brief.origin, brief.stack) = (Origin::Unknown, Vec::new());
        if let Some(object) = &mut brief.object {
            (object.variable, object.allocated, object.freed) = Default::default();
        }
        fitting(&brief)
    })
}

fn summarise(process: &Process, activity: &gpusafe_report::Activity) -> Activity {
    const LONGEST_NOTE: usize = 500;
    let total = |count: fn(&KernelCoverage) -> u64| activity.kernels.values().map(count).sum();
    let shorten = |note: &String| note.chars().take(LONGEST_NOTE).collect();
    Activity {
        mode: process.options.mode.into(),
        launches: total(KernelCoverage::launches),
        launches_checked: total(KernelCoverage::checked),
        notes: activity.notes.iter().map(shorten).collect(),
    }
}
