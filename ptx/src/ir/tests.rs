//! What the parser makes of odd and bad input.

use super::*;

fn kernel(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90a, debug\n.entry k() {{\n.reg .b32 %r<4>; .reg .pred p;\n{body}\n}}"
    )
}

fn error(text: &str) -> String {
    parse(text).unwrap_err().to_string()
}

#[test]
fn instructions_print_as_they_were_meant() {
    for (written, printed) in [
        (
            "@!p  ld.global.L1::evict_last.u32 %r1,[ %r2 + -8 ];",
            "@!p ld.global.L1::evict_last.u32 %r1, [%r2+-8];",
        ),
        (
            "shfl.sync.up.b32 %r1|p, %r2, 0x1F, 010, -1U;",
            "shfl.sync.up.b32 %r1|p, %r2, 31, 8, -1;",
        ),
        ("mov.f64 %r1, -1.5e-3; // ;", "mov.f64 %r1, -1.5e-3;"),
        (
            "novel /* ; */ {%r1, _}, [%r2, {%r3.b0}], !p, (1<<4);",
            "novel {%r1, _}, [%r2, {%r3.b0}], !p, (1<<4);",
        ),
        ("mov.u32 %r1, %tid.x;", "mov.u32 %r1, %tid.x;"),
    ] {
        let text = kernel(written);
        let module = parse(&text).unwrap();
        let body = module.functions[0].body.as_ref().unwrap();
        assert_eq!(Names::new(body).instruction(&body.instructions[0]), printed);
        assert_eq!((module.sm(), module.debug), (90, true));
    }
}

#[test]
fn registers_cost_nothing_until_they_are_used() {
    let text = kernel(".reg .b64 %big<4000000000>; mov.b64 %big3999999999, %big4000000000;");
    let module = parse(&text).unwrap();
    let body = module.functions[0].body.as_ref().unwrap();
    assert!(matches!(
        body.instructions[0].operands[..],
        [Operand::Register(_), Operand::Special(_)]
    ));
    assert_eq!(body.registers.len(), 2);
}

#[test]
fn a_jump_table_may_count_its_labels() {
    let text = kernel("T: .branchtargets END, L<2>; brx.idx %r1, T; L0: L1: END: ret;");
    let module = parse(&text).unwrap();
    let body = module.functions[0].body.as_ref().unwrap();
    assert_eq!(
        Names::new(body).label_statement(LabelId(0)),
        "T: .branchtargets END, L0, L1;"
    );
    assert!(error(&text.replace("<2>", "<4000000000>")).contains("no label `L2`"));
}

#[test]
fn errors_name_the_line_and_the_cause() {
    assert_eq!(
        error("\u{1b}[31m"),
        "line 1: expected `.version`, found `[`"
    );
    assert_eq!(
        error(".version \u{9b}"),
        "line 1: expected a version, found `\\u{9b}`"
    );
    assert_eq!(
        error(&kernel("mov.u32 %r1, [%r2;")),
        "line 5: expected `,` or `]`, found `;`"
    );
    assert_eq!(
        error(&kernel("@%r9 ret;")),
        "line 5: `%r9` is not a register"
    );
    assert_eq!(
        error(&kernel("{ INNER: } bra INNER;")),
        "line 6: the function above has no label `INNER`"
    );
}

#[test]
fn the_header_may_name_several_targets() {
    let module = parse(".version 8.0 .target sm_80 .target sm_90 .address_size 64 .entry k() {}");
    let module = module.unwrap();
    assert_eq!((module.sm(), module.address_bits), (90, 64));
    assert_eq!(module.functions[0].name, "k");
}

#[test]
fn a_stray_directive_is_refused_and_hides_nothing() {
    let text = |item: &str| format!(".version 8.0 .target sm_90 .func f() .entry k() {{}}\n{item}");
    assert!(parse(&text(".pragma \"nounroll\";")).is_ok());
    for name in [".version", ".target", ".address_size", ".novel"] {
        assert_eq!(
            error(&text(&format!("{name} 9.0 .global .u32 hidden;"))),
            format!("line 2: expected a declaration, found `{name}`")
        );
    }
}

#[test]
fn a_modifier_may_hold_a_ratio() {
    let mnemonic = "tcgen05.ld.spcompress.sync.aligned.32x32b.x4.max.sp::2:4.f32.b2";
    let text = kernel(&format!("L2:{mnemonic} {{%r0}}, {{%r1, %r2}}, [%r2];"));
    let module = parse(&text).unwrap();
    let body = module.functions[0].body.as_ref().unwrap();
    assert_eq!(body.labels[0].name, "L2");
    assert_eq!(body.instructions[0].mnemonic, mnemonic);
    assert_eq!(body.instructions[0].writes().len(), 3);
}

#[test]
fn nesting_is_limited() {
    assert!(error(&kernel(&"{".repeat(100_000))).contains("scopes nest more than 64"));
    assert!(
        error(&kernel(&format!("mov %r1, {}", "(".repeat(100_000))))
            .contains("brackets nest more than 64")
    );
}

#[test]
fn damaged_text_is_refused_or_instrumented_without_a_panic() {
    let mut accepted = 0;
    for text in [
        include_str!("../../tests/files/accesses.ptx"),
        include_str!("../../tests/files/roots-joins.ptx"),
    ] {
        let words = text.match_indices([' ', ',', '.']).map(|(at, _)| at);
        for (start, end) in words.clone().zip(words.skip(1)) {
            for damaged in [
                text[..start].to_owned(),
                [&text[..start], &text[end..]].concat(),
            ] {
                accepted +=
                    usize::from(crate::instrument(&damaged, &crate::Options::default()).is_ok());
            }
        }
    }
    assert!(accepted > 100, "{accepted}");
}
