//! Every form of `wgmma` and `multimem` that ptxas assembles for sm_90a.

use std::process::Command;

use gpusafe_machine_code_tests::survey::{self, Survey};
use gpusafe_plan::{Launch, Resolved};
use gpusafe_sass::Environment;
use gpusafe_suite::nvcc;

/// A cubin with a kernel for each of `bodies`, named `k0` and so on.
fn assemble(bodies: &[String]) -> Vec<u8> {
    let kernel = |(number, body)| {
        format!(
            ".entry k{number}(.param .b64 first, .param .b64 second, .param .b64 third) {{
                .reg .b64 a, b, out, l<1>; .reg .b32 m, r<128>; .reg .b16 h<8>;
                ld.param.b64 a, [first]; ld.param.b64 b, [second]; ld.param.b64 out, [third];
                {body}
            }}\n"
        )
    };
    let kernels: String = bodies.iter().enumerate().map(kernel).collect();
    let folder = tempfile::tempdir().unwrap();
    let [ptx, cubin] = ["forms.ptx", "forms.cubin"].map(|name| folder.path().join(name));
    let text = format!(".version 8.4\n.target sm_90a\n.address_size 64\n{kernels}");
    std::fs::write(&ptx, text).unwrap();
    let mut ptxas = Command::new(nvcc::find_tool("ptxas").unwrap());
    ptxas.args(["-arch=sm_90a", "-o"]).args([&cubin, &ptx]);
    assert!(ptxas.status().unwrap().success());
    std::fs::read(cubin).unwrap()
}

/// nvdisasm must agree on each instruction, and read the first kernel's whole cubin.
fn survey(bodies: &[String]) -> Survey {
    let mut survey = Survey::default();
    survey
        .add(&assemble(bodies), |name| Some(name == "k0"))
        .unwrap();
    survey.finish(90).unwrap();
    assert!(
        survey.rewritten as usize == bodies.len() && survey.complaints.is_empty(),
        "{survey}"
    );
    survey
}

fn vector(file: char, count: u32) -> String {
    let names = Vec::from_iter((0..count).map(|number| format!("{file}{number}")));
    format!("{{{}}}", names.join(", "))
}

/// One group of `count` products, such as `sync.aligned.m64n8k16.f32.f16.f16`, of `columns` columns.
fn products(count: usize, kind: &str, columns: u32, operands: &str) -> String {
    let product = format!(
        "wgmma.mma_async.{kind} {}, {operands}; add.s64 b, b, 2;",
        vector('r', columns / 2)
    );
    let each = |text: fn(u32) -> String| String::from_iter((0..columns / 2).map(text));
    let loads = each(|number| format!("ld.global.b32 r{number}, [out + {}];", 4 * number));
    let stores = each(|number| format!("st.global.b32 [out + {}], r{number};", 4 * number));
    format!(
        "ld.global.b32 m, [out]; {loads} wgmma.fence.sync.aligned; {}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {stores}",
        product.repeat(count)
    )
}

#[test]
fn every_product_is_decoded_and_checked() {
    let mut bodies = Vec::new();
    for (depth, types, rest) in [
        (16, "f32.f16.f16", ", 1, 1, 1, 0"),
        (16, "f32.bf16.bf16", ", -1, -1, 0, 1"),
        (8, "f32.tf32.tf32", ", 1, 1"),
        (32, "f32.e4m3.e5m2", ", 1, 1"),
        (32, "s32.s8.u8", ""),
        (256, "s32.b1.b1.and.popc", ""),
    ] {
        let is_integer = types.starts_with('s');
        for columns in (8..=256)
            .step_by(8)
            .filter(|n| !is_integer || *n <= 32 || n % 16 == 0)
        {
            let dense = format!("sync.aligned.m64n{columns}k{depth}.{types}");
            bodies.push(products(1, &dense, columns, &format!("a, b, 1{rest}")));
            if columns == 48 {
                let rest = if depth == 16 { ", 1, 1, 1" } else { rest };
                let operands = format!("{{m, m, m, m}}, b, 1{rest}");
                bodies.push(products(1, &dense, columns, &operands));
            }
            if depth < 256 && (types.contains("s8") || columns == 48) {
                let sparse = format!("sp.sync.aligned.m64n{columns}k{}.{types}", 2 * depth);
                bodies.push(products(
                    1,
                    &sparse,
                    columns,
                    &format!("a, b, m, 0, 1{rest}"),
                ));
            }
        }
    }
    assert_eq!(survey(&bodies).partial, 0);
}

#[test]
fn the_last_product_of_a_group_gets_the_room_that_the_launch_leaves() {
    // Eight groups of lines, 1,024 bytes apart, with the widest swizzle. The second factor is unknown.
    let first = "cvt.u32.u64 m, a; mov.b64 a, {m, 0x40000040};";
    let group = products(
        3,
        "sync.aligned.m64n8k16.f32.f16.f16",
        8,
        "a, b, 1, 1, 1, 0, 0",
    );
    let plan = survey::rewrite(&assemble(&[format!("{first} {group}")]), 90, "k0")
        .unwrap()
        .plan;
    assert_eq!(
        (plan.counts.checked, plan.counts.unchecked),
        (4 + 2 + 4, 2 + 2)
    );

    let launch = Launch {
        grid: [1; 3],
        block: [128, 1, 1],
        dynamic_shared: 8192,
        params: &[0; 24],
        meets_unknown: false,
    };
    let environment = Environment {
        tables: 0,
        heap: 0,
        variables: &[],
        static_shared: 0,
        cluster_blocks: 1,
        launch: 0,
    };
    let mut out = Vec::new();
    plan.prepare(&launch, &environment, &mut |_| Resolved::Unknown, &mut out);
    for greatest in [0x400 + 96, 0x400 + 8192 - 128] {
        let limit: u64 = (greatest / 16) << 16 | 0xffff;
        assert!(
            out.as_chunks().0.contains(&limit.to_le_bytes()),
            "{greatest}"
        );
    }
}

#[test]
fn every_multimem_instruction_is_decoded() {
    let mut forms = Vec::new();
    for (bits, file) in [(32, 'r'), (64, 'l')] {
        let kinds = [
            "add.u", "min.u", "min.s", "max.u", "max.s", "and.b", "or.b", "xor.b", "add.f",
        ];
        forms.extend(kinds.map(|kind| (format!("{kind}{bits}"), format!("{file}0"))));
    }
    forms.extend([2, 4].map(|count| (format!("add.v{count}.f32"), vector('r', count))));
    for operation in ["add", "add.acc::f32", "min", "max"] {
        for half in ["f16", "bf16"] {
            forms.push((format!("{operation}.{half}x2"), "r0".into()));
            forms.extend(
                [2, 4].map(|count| (format!("{operation}.v{count}.{half}x2"), vector('r', count))),
            );
            forms.extend(
                [2, 4, 8].map(|count| (format!("{operation}.v{count}.{half}"), vector('h', count))),
            );
        }
    }
    let body = |(form, value): (String, String)| {
        let (operation, rest) = form.split_once('.').unwrap();
        let ty = rest.trim_start_matches("acc::f32.");
        let mut body = format!(
            "multimem.ld_reduce.relaxed.sys.global.{form} {value}, [a + 16];
            multimem.st.relaxed.sys.global.{ty} [b], {value};"
        );
        if operation == "add" || !ty.contains("f16") {
            body += &format!("multimem.red.relaxed.sys.global.{operation}.{ty} [out], {value};");
        }
        body
    };
    survey(&Vec::from_iter(forms.into_iter().map(body)));
}
