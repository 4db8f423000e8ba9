use super::*;
use crate::ir::parse;

fn text(variable: &str, use_it: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n{variable}\n.global .u32 unused;
        .extern .func free(.param .b64 p);
        .func inner();
        .func outer() {{ call.uni inner; ret; }}
        .func inner() {{ .loc 1 2 3, function_name $first, inlined_at 1 1 1\nret; }}
        .func spare() {{ ret; }}
        .visible .entry calls() {{ call.uni outer; ret; }}
        .visible .entry alone() {{ .reg .b64 %a; {use_it} ret; }}
        .file 1 \"a.cu\"
        .section .debug_info {{ .b64 outer }}
        .section .debug_str {{\n$first:\n.b8 97,0\n$second:\n.b8 98,0\n}}"
    )
}

#[test]
fn a_kernel_keeps_what_it_needs_and_nothing_else() {
    let text = text(".shared .u32 v;", "mov.u64 %a, v;");
    let split = Split::new(&parse(&text).unwrap(), &Options::default());
    for (kernel, expected) in [
        ("calls", &["calls", "inner", "outer"][..]),
        ("alone", &["alone", "v"]),
    ] {
        let part = split.text(&text, kernel).unwrap();
        let module = parse(&part).unwrap();
        let functions = module.functions.iter().map(|own| own.name);
        let mut names: Vec<_> = functions
            .chain(module.variables.iter().map(|own| own.name))
            .collect();
        names.sort_unstable();
        assert_eq!(names, expected);
        assert_eq!(module.files.len(), 1);
        assert_eq!(part.contains("$first:"), kernel == "calls");
        assert!(!part.contains("$second") && !part.contains("debug_info"));
    }
    assert_eq!(split.text(&text, "outer"), None);
    assert_eq!(split.variables, ["unused"]);
}

#[test]
fn what_one_kernel_shares_does_not_tie_another() {
    let address = "mov.u64 %a, v;";
    for (variable, use_it, sharing) in [
        (".shared .u32 v;", address, Sharing::Variables),
        (
            ".global .b8 $str[2] = {97, 0};",
            "mov.u64 %a, $str;",
            Sharing::Variables,
        ),
        (".global .u32 v;", address, Sharing::Variables),
        ("", "{ .param .b64 p; call free, (p); }", Sharing::Heap),
        (
            ".const .u64 v = 1;",
            "ld.const.u64 %a, [v];",
            Sharing::Variables,
        ),
        (
            ".const .u64 v[2];",
            "mov.u64 %a, v; add.s64 %a, %a, 8; ld.const.u64 %a, [%a];",
            Sharing::Variables,
        ),
        ("", "ld.const.u64 %a, [%a];", Sharing::Module),
        (
            ".const .u64 v;",
            ".reg .b32 %r; mov.u32 %r, v;",
            Sharing::Module,
        ),
        (
            ".const .u64 v;",
            "mov.u64 %a, v; st.u64 [8], %a;",
            Sharing::Module,
        ),
        ("", "cvta.to.const.u64 %a, %a;", Sharing::Module),
        (".global .texref v;", address, Sharing::Module),
        ("", ".global .u32 v; mov.u64 %a, v;", Sharing::Module),
        ("", "mov.u64 %a, spare;", Sharing::Module),
    ] {
        let text = text(variable, use_it);
        let split = Split::new(&parse(&text).unwrap(), &Options::default());
        assert_eq!(
            Vec::from_iter(split.kernels()),
            [("alone", sharing), ("calls", Sharing::Code)],
            "{variable} {use_it}"
        );
        assert_eq!(
            split.text(&text, "alone").is_none(),
            sharing == Sharing::Module
        );
    }
}

#[test]
fn a_kernel_with_many_constants_leaves_only_if_it_can_be_proved() {
    let chase = "ld.global.u64 %a, [%a];";
    for (loads, step, sharing) in [
        (2, chase, Sharing::Variables),
        (40, "", Sharing::Variables),
        (40, chase, Sharing::Module),
        (
            2,
            "L: ld.global.u64 %a, [%a+8]; st.u32 [%a], %r; bra L;",
            Sharing::Module,
        ),
    ] {
        let text = format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n.const .u32 v;
            .visible .entry k(.param .u64 p) {{ .reg .b64 %a; .reg .b32 %r;
            ld.param.u64 %a, [p]; {} {step} st.global.u32 [%a], %r; ret; }}",
            "ld.const.u32 %r, [v];".repeat(loads)
        );
        let split = Split::new(&parse(&text).unwrap(), &Options::default());
        assert_eq!(split.kernels["k"].sharing, sharing, "{loads} {step}");
    }
}

#[test]
fn in_a_link_a_kernel_leaves_only_with_what_no_other_unit_can_change() {
    let header = ".version 8.0\n.target sm_90\n.address_size 64\n";
    let other = format!("{header}.visible .func strong() {{ ret; }} .weak .func f() {{ ret; }}");
    let sharing = |declaration: &str, use_it: &str, third: &[Unit<'_>]| {
        let text =
            format!("{header}{declaration}\n.visible .entry k() {{ .reg .b64 %a; {use_it} }}");
        let units = [&[Unit::Ptx(&text), Unit::Ptx(&other)], third].concat();
        Split::of_link(&units, &Options::default()).unwrap()[0].kernels["k"].sharing
    };
    let (address, call) = ("mov.u64 %a, v;", "call strong;");
    for (declaration, use_it, expected) in [
        (".extern .global .u32 v;", address, Sharing::Variables),
        (".visible .const .u32 v;", address, Sharing::Variables),
        (".global .u32 v;", address, Sharing::Module),
        (
            ".extern .func vprintf();",
            "call vprintf;",
            Sharing::Variables,
        ),
        (".weak .func f() { ret; }", "call f;", Sharing::Code),
        (".weak .func f() { exit; }", "call f;", Sharing::Module),
        (".weak .func strong() { ret; }", call, Sharing::Module),
        (".extern .func strong();", call, Sharing::Module),
    ] {
        assert_eq!(sharing(declaration, use_it, &[]), expected, "{declaration}");
    }
    assert_eq!(
        sharing("", "", &[Unit::MachineCode(b"any")]),
        Sharing::Module
    );
}

#[test]
fn a_tied_kernel_gets_variants_once_unless_another_body_may_win() {
    let unit = |more: &str| {
        format!(
            ".version 8.0\n.target sm_90\n.address_size 64\n.extern .func far();
            .weak .entry same() {{ call far; }} .weak .entry other() {{ call far; {more} }}"
        )
    };
    let units = [unit(""), unit("exit;")];
    let splits = Split::of_link(
        &units.each_ref().map(|own| Unit::Ptx(own)),
        &Options::default(),
    );
    let tied = Split::tied(&splits.unwrap());
    assert_eq!(tied, [["same".to_owned()].into(), [].into()]);
}
