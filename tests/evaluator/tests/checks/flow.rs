//! Dominators and values against their definitions, on graphs of any shape.

use std::collections::BTreeSet;

use gpusafe_evaluator::random::Tape;
use gpusafe_ptx::flow::*;
use gpusafe_ptx::ir::parse;
use gpusafe_ptx::ir::{Body, InstId};

/// Checks functions whose blocks read and write three registers, and jump anywhere.
fn with_random_flows(check: impl Fn(&Body<'_>, &Flow, &str)) {
    for seed in 0..1000 {
        let mut tape = Tape::seeded(seed);
        let count = 2 + tape.below(20);
        let mut ptx =
            ".version 8.0 .target sm_90 .entry k() { .reg .b32 %r<3>; .reg .pred %p;\n".to_owned();
        for block in 0..count {
            let (to, from, target) = (tape.below(3), tape.below(3), tape.below(count));
            let [write, jump] = [["", "", "@%p"], ["", "@%p", "@%p"]].map(|own| tape.pick(&own));
            ptx += &format!("L{block}: {write} mov.u32 %r{to}, %r{from}; {jump} bra L{target};\n");
        }
        ptx += "}";
        let module = parse(&ptx).unwrap();
        let body = module.functions[0].body.as_ref().unwrap();
        check(body, &Flow::new(body), &ptx);
    }
}

/// All that `next` leads to from `start`, and that too.
fn closure<T: Copy + Ord>(start: T, next: impl Fn(T) -> Vec<T>) -> BTreeSet<T> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![start]);
    while let Some(own) = pending.pop() {
        if found.insert(own) {
            pending.extend(next(own));
        }
    }
    found
}

#[test]
fn a_block_dominates_those_that_no_path_reaches_without_it() {
    with_random_flows(|_, flow, ptx| {
        for &above in &flow.cfg.order {
            let reached = closure(Cfg::ENTRY, |block| match block == above {
                true => Vec::new(),
                false => flow.cfg[block].successors.to_vec(),
            });
            for &below in &flow.cfg.order {
                let expected = below == above || !reached.contains(&below);
                assert_eq!(flow.dominators.dominates(above, below), expected, "{ptx}");
            }
        }
    });
}

#[test]
fn a_use_sees_just_the_writes_that_reach_it() {
    with_random_flows(|body, Flow { cfg, ssa, .. }, ptx| {
        // `None` stands for the function's start.
        let before = |inst: InstId| {
            let block = &cfg[cfg.block_of(inst)];
            match inst.index() == block.range.start {
                true => (block.predecessors.iter().map(|&from| cfg[from].last())).collect(),
                false => vec![Some(InstId::new(inst.index() - 1))],
            }
        };
        for inst in cfg.instructions() {
            for &value in ssa.reads(inst) {
                let writes = |own: InstId| body[own].writes().contains(&ssa[value].register);
                let passes = |&own: &InstId| !writes(own) || body[own].guard.is_some();
                let back = |own: Option<InstId>| own.filter(passes).map_or(Vec::new(), before);
                let passed = before(inst).into_iter().flat_map(|own| closure(own, back));
                let expected: BTreeSet<_> = passed.filter(|own| own.is_none_or(writes)).collect();

                let merged = closure(value, |own| ssa[own].merges().collect());
                let found = merged.iter().filter_map(|&own| match ssa[own].definition {
                    Definition::Entry => Some(None),
                    Definition::Instruction { inst, .. } => Some(Some(inst)),
                    Definition::Phi { .. } => None,
                });
                assert_eq!(found.collect::<BTreeSet<_>>(), expected, "{ptx}");
            }
        }
    });
}

#[test]
fn a_phi_joins_different_values() {
    with_random_flows(|_, Flow { ssa, .. }, ptx| {
        for (index, value) in ssa.values.iter().enumerate() {
            let others = value.merges().filter(|input| input.index() != index);
            let is_phi = matches!(value.definition, Definition::Phi { .. });
            assert!(
                !is_phi || others.collect::<BTreeSet<_>>().len() > 1,
                "{ptx}"
            );
        }
    });
}
