//! One call into a library: check its operands, report the bad ones, and pass it on.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpusafe_options::OnError;
use gpusafe_report::Verdict;

use super::arguments::Words;
use super::binding::Target;
use super::bounds::{self, Place};
use super::entry::forward;
use super::operand::Operands;
use super::table::{Function, Routine};
use super::{cublas, cublas_lt, nccl, scope, vectors};
use crate::findings::host;
use crate::findings::{FINDINGS, Findings};

const SUCCESS: i32 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    /// All its operands are within bounds.
    Checked,
    Unchecked,
    /// It is left out, as a kernel's bad access is. An error would end most programs.
    Skipped,
}

/// # Safety
/// `words` are the program's arguments for `target`.
pub unsafe fn run(target: &Target, words: &Words) -> i32 {
    // SAFETY: the caller's promise.
    let pass_on = || unsafe { forward(target.address, words) };
    let Some(findings) = FINDINGS.get().filter(|_| !scope::in_call()) else {
        return pass_on();
    };
    let routine = target.function.routine;
    let checked = match routine {
        Routine::GroupStart => {
            scope::start_group();
            false
        }
        Routine::GroupEnd => scope::end_group(),
        _ => {
            // SAFETY: the caller's promise.
            let operands = || unsafe { operands(target, words) };
            let decide = AssertUnwindSafe(|| decide(findings, target.function, operands()));
            match catch_unwind(decide).unwrap_or(Decision::Unchecked) {
                Decision::Skipped => return SUCCESS,
                decision => decision == Decision::Checked,
            }
        }
    };
    if let Routine::Collective(_) = routine {
        scope::join_group(checked);
    }
    scope::within(checked, pass_on)
}

/// # Safety
/// As for [`run`].
unsafe fn operands(target: &Target, words: &Words) -> Option<Operands> {
    let (arguments, queries) = (&target.function.arguments(words), &target.queries?);
    // SAFETY: the caller's promise, and a target's queries are those of its routine.
    unsafe {
        match target.function.routine {
            Routine::Blas(types) => cublas::operands(types, arguments, queries),
            Routine::Vectors(routine) => vectors::operands(routine, arguments, queries),
            Routine::Matmul => cublas_lt::operands(arguments, queries),
            Routine::Collective(shares) => nccl::operands(shares, arguments, queries),
            Routine::GroupStart | Routine::GroupEnd => None,
        }
    }
}

fn decide(findings: &Findings, function: &Function, operands: Option<Operands>) -> Decision {
    // Other ranks would wait for ever for a collective that one left out.
    let skips = !function.routine.is_nccl();
    let mut checked = operands
        .as_ref()
        .is_some_and(|operands| !operands.incomplete);
    let mut reported = false;
    for operand in operands.iter().flat_map(|operands| &operands.list) {
        let place = bounds::place(&findings.objects.read(), operand, findings.captures.any());
        checked &= matches!(place, Place::Inside);
        let Place::Outside(object) = place else {
            continue;
        };
        let mut notes = vec![format!("operand {} has {}", operand.name, operand.shape)];
        if findings.process.options.on_error != OnError::Stop {
            notes.push(match skips {
                true => "the call is left out, so its results are not written".into(),
                false => "the call runs all the same, since other ranks wait for it".into(),
            });
        }
        let name = function.documented_name();
        let verdict = host::bad_operand(findings, &name, operand.span(), object.as_ref(), notes);
        reported |= verdict != Verdict::Suppressed;
    }
    if reported && skips {
        Decision::Skipped
    } else if checked {
        Decision::Checked
    } else {
        tracing::debug!(
            "not all operands of {} are known to be in bounds",
            function.documented_name()
        );
        Decision::Unchecked
    }
}
