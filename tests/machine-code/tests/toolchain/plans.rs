//! What the host is told of each kernel.

use gpusafe_container::Cubin;
use gpusafe_machine_code_tests::{nvdisasm, survey};
use gpusafe_plan::Operation;
use gpusafe_sass::Refusal;

use crate::{GPUS, cubin, cubin_with, rewrite};

#[test]
fn only_pointers_from_memory_are_looked_up() {
    for sm in GPUS {
        for kernel in [
            "copy",
            "in_struct",
            "either",
            "indexed",
            "variable",
            "divided",
            "halves",
            "local",
            "calls",
            "crowded",
        ] {
            let plan = rewrite(sm, kernel).plan;
            assert!(plan.has_checks() && !plan.looks_up, "{kernel} for sm_{sm}");
        }
        assert!(rewrite(sm, "loaded").plan.looks_up);
    }
}

#[test]
fn only_an_offset_from_memory_can_lead_to_a_later_object() {
    for sm in GPUS {
        let plans = ["copy", "far", "scattered", "awaits"].map(|name| rewrite(sm, name).plan);
        let facts = plans.map(|plan| (plan.loads_offsets, plan.sees_host));
        let expected = [(false, false), (false, false), (true, false), (false, true)];
        assert_eq!(facts, expected, "sm_{sm}");
    }
}

#[test]
fn fixed_addresses_need_no_check() {
    for sm in GPUS {
        assert!(!rewrite(sm, "nothing").plan.has_checks());
        let counts = rewrite(sm, "shared").plan.counts;
        assert_eq!((counts.safe, counts.checked), (1, 4), "sm_{sm}");
    }
}

#[test]
fn variables_constants_and_the_heap_stay_the_programs_own() {
    for sm in GPUS {
        let variable = rewrite(sm, "variable");
        assert_eq!(
            (variable.variables.len(), variable.plan.constants.is_some()),
            (1, false)
        );
        assert_eq!(
            Cubin::parse(&variable.cubin).unwrap().variables().unwrap(),
            [""; 0]
        );
        assert_eq!(
            rewrite(sm, "weighted").plan.constants.unwrap().variable,
            "WEIGHTS"
        );
        assert!(rewrite(sm, "heap").plan.uses_heap && !rewrite(sm, "talks").plan.uses_heap);
    }
}

#[test]
fn a_pointer_to_a_constant_does_not_lead_into_the_copys_bank() {
    for sm in GPUS {
        let copy = rewrite(sm, "points");
        let field = if sm == 90 {
            "c[0x0][0xd0]"
        } else {
            "c[0x0][0x50]"
        };
        let reads = |cubin| nvdisasm::cubin(cubin).unwrap().contains(field);
        assert!(reads(cubin(sm)) && !reads(&copy.cubin), "sm_{sm}");
    }
}

#[test]
fn checks_cost_no_occupancy() {
    // Registers are given out in eights, and up to 32 leave room for every warp.
    let taken = |registers: u32| registers.max(32).next_multiple_of(8);
    for sm in GPUS {
        for kernel in Cubin::parse(cubin(sm)).unwrap().kernels().unwrap() {
            if let Ok(rewritten) = survey::rewrite(cubin(sm), sm, &kernel.name) {
                let [checked] = &Cubin::parse(&rewritten.cubin).unwrap().kernels().unwrap()[..]
                else {
                    panic!("not one kernel")
                };
                assert_eq!(
                    (&checked.name, taken(checked.registers)),
                    (&kernel.name, taken(kernel.registers))
                );
            }
        }
    }
}

#[test]
fn a_site_names_its_function_and_its_line_or_offset() {
    let sites = |cubin| {
        let plan = survey::rewrite(cubin, 90, "calls").unwrap().plan;
        Vec::from_iter((0..).map_while(|number| plan.site(number)))
    };
    let plain = sites(cubin(90));
    assert_eq!(
        (plain[0].function.as_str(), plain[0].operation),
        ("calls", Operation::Write)
    );
    assert!(
        plain
            .iter()
            .any(|site| site.function == "_Z5twicePi" && site.operation == Operation::Read)
    );
    assert!(plain.iter().all(|site| site.lines.is_empty() && site.offset.is_some_and(|offset| offset % 16 == 0)));

    let line = &sites(cubin_with(90, "-lineinfo"))[0].lines[0];
    let text = include_str!("kernels.cu")
        .lines()
        .nth(line.line as usize - 1)
        .unwrap();
    assert!(
        line.file.ends_with("kernels.cu") && text.starts_with("KERNEL calls"),
        "{line:?}"
    );
}

#[test]
fn what_cannot_be_copied_is_refused() {
    let refusal = |sm, kernel| survey::rewrite(cubin(90), sm, kernel).unwrap_err();
    assert_eq!(refusal(90, "absent"), Refusal::NoKernel);
    assert_eq!(refusal(120, "copy"), Refusal::Architecture(120));
}
