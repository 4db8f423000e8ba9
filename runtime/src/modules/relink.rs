//! Modules that were linked from several units: each unit with PTX is instrumented, and all are
//! linked again.

use std::sync::Arc;

use gpusafe_container::{self as container, Cubin, Selected};
use gpusafe_ptx::split::Split;
use gpusafe_ptx::{Entries, Link, Options, Unit};
use gpusafe_report::closed_ptx;

use super::Modules;
use super::build::{self, Built, Request};
use super::compiler::{self, Input};
use super::frames::Measured;
use super::job::{self, Refusal};
use super::{occupancy, threads};

/// One input of the new link.
pub enum Source {
    Ptx(Selected),
    MachineCode(Vec<u8>),
}

impl Source {
    pub fn unit(&self) -> Unit<'_> {
        match self {
            Self::Ptx(selected) => Unit::Ptx(&selected.ptx),
            Self::MachineCode(code) => Unit::MachineCode(code),
        }
    }

    pub fn ptx(self) -> Option<Selected> {
        match self {
            Self::Ptx(selected) => Some(selected),
            Self::MachineCode(_) => None,
        }
    }
}

/// The units of `request`, unless none has PTX. None if it was not linked, or does not tell from what.
pub fn sources(request: &Request<'_>) -> Option<Result<Vec<Source>, Refusal>> {
    if !request.units.is_empty() {
        return Some(select(request));
    }
    let (units, options) = Cubin::parse(request.image).ok()?.linked_ptx()?;
    Some(select(&Request {
        units: units.iter().map(String::as_bytes).collect(),
        jit_options: options.command_line(),
        ..*request
    }))
}

fn select(request: &Request<'_>) -> Result<Vec<Source>, Refusal> {
    let (mut sources, mut refusal) = (Vec::new(), None);
    for unit in &request.units {
        if matches!(Input::of(unit), Input::HostObject | Input::HostArchive) {
            sources.push(Source::MachineCode(unit.to_vec()));
            continue;
        }
        match build::select(unit, request.sm, &request.jit_options) {
            Ok(mut selected) if closed_ptx(&selected.ptx).is_none() => {
                let (major, minor) = compiler::newest_ptx();
                Link::prepare(&mut selected.ptx, (major.into(), minor.into()));
                selected.options.relocatable = true;
                sources.push(Source::Ptx(selected));
            }
            without => {
                refusal = refusal.or(without.err());
                let code = container::choose(unit, request.sm)?.bytes.into_owned();
                sources.push(Source::MachineCode(code));
            }
        }
    }
    if sources.iter().any(|unit| matches!(unit, Source::Ptx(_))) {
        return Ok(sources);
    }
    let only_machine_code = || Refusal::Settled("it was linked from machine code only".into());
    Err(refusal.map_or_else(only_machine_code, Refusal::from))
}

/// The checked form of `request`, whose units are `sources`. Those with PTX have these `splits`.
pub fn link(
    modules: &Modules,
    request: &Request<'_>,
    sources: Vec<Source>,
    splits: &[Split],
    tag: u64,
) -> Result<Built, Refusal> {
    let original = build::machine_code(request);
    let registers = original.as_deref().map(build::registers).transpose()?;
    let registers = registers.unwrap_or_default();
    let units = sources.iter().map(Source::unit);
    let options = Options {
        relocatable: true,
        entries: Entries::Lookups,
        linked_alone: sources.len() == 1,
        link: Some(Arc::new(Link::survey(&Vec::from_iter(units), &registers))),
        ..build::options(modules, request.sm, tag, registers.clone())
    };
    let compile = move |(index, (source, tied))| match source {
        Source::MachineCode(code) => Ok((None, code, Measured::default())),
        Source::Ptx(selected) => job::contain(|| {
            let options = Options {
                tag: tag.wrapping_add(index),
                tied,
                ..options.clone()
            };
            let unit = build::compile(&selected.ptx, &selected, &options)?;
            Ok((Some(unit.plan), unit.code, unit.frames))
        }),
    };
    let (mut plans, mut inputs, mut frames) = (Vec::new(), Vec::new(), Measured::default());
    let mut tied = Split::tied(splits).into_iter();
    let units = sources.into_iter().map(|source| {
        let own = source.unit().ptx().and_then(|_| tied.next());
        (source, own.unwrap_or_default())
    });
    for unit in threads::map((0..).zip(units).collect(), compile) {
        let (plan, code, measured) = unit?;
        plans.extend(plan);
        inputs.push(code);
        frames.add(measured);
    }
    let mut cubin = compiler::link(&inputs)
        .map_err(|why| Refusal::Failed(format!("the checked units did not link: {why}")))?;
    occupancy::keep(&registers, &mut cubin)?;
    Ok(Built {
        frames: frames.growth(&plans),
        plans,
        cubin,
    })
}
