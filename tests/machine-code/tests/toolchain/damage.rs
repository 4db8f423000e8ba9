//! Damaged cubins are refused or rewritten, and never bring a panic.

use gpusafe_machine_code_tests::survey::rewrite;
use gpusafe_sass::{Offline, Options, Refusal};
use object::{Object, ObjectSection};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::cubin;

const KERNELS: [&str; 6] = ["indexed", "shared", "local", "talks", "heap", "calls"];

#[test]
fn random_damage_to_headers_attributes_and_code() {
    let rounds: u64 = std::env::var("GPUSAFE_ROUNDS").map_or(600, |rounds| rounds.parse().unwrap());
    let (mut rewritten, mut refused) = (0, 0);
    for seed in 0..rounds {
        let mut random = StdRng::seed_from_u64(seed);
        let (sm, kernel) = (
            [80, 90][random.random_range(0..2)],
            KERNELS[random.random_range(0..KERNELS.len())],
        );
        let file = object::File::parse(cubin(sm)).unwrap();
        let is_read = |name: &str| {
            name.ends_with(kernel)
                || [".symtab", ".nv.info"].contains(&name)
                || name.contains("constant4")
        };
        let ranges = file
            .sections()
            .filter(|section| is_read(section.name().unwrap()))
            .filter_map(|section| section.file_range());
        let mut ranges: Vec<_> = ranges
            .filter(|range| range.1 > 0)
            .map(|(start, size)| start..start + size)
            .collect();
        let mut bytes = cubin(sm).to_vec();
        ranges.push(0..bytes.len() as u64);
        for _ in 0..random.random_range(1..6) {
            let range = ranges[random.random_range(0..ranges.len())].clone();
            let byte = &mut bytes[usize::try_from(random.random_range(range)).unwrap()];
            *byte = [
                0,
                0xff,
                random.random(),
                *byte ^ 1 << random.random_range(0..8),
            ][random.random_range(0..4)];
        }
        let options = Options {
            in_module: seed % 4 == 0,
            ..Options::default()
        };
        match std::panic::catch_unwind(|| {
            gpusafe_sass::rewrite(&bytes, sm, kernel, &options, &mut Offline)
        })
        .unwrap_or_else(|_| panic!("seed {seed}"))
        {
            Ok(_) => rewritten += 1,
            Err(_) => refused += 1,
        }
    }
    assert!(
        rewritten > 0 && refused > 0,
        "{rewritten} rewritten, {refused} refused"
    );
}

#[test]
fn a_cut_file_and_an_unknown_opcode_are_named() {
    let whole = cubin(90);
    assert!(matches!(
        rewrite(&whole[..whole.len() / 2], 90, "copy"),
        Err(Refusal::Damaged(_))
    ));

    let file = object::File::parse(whole).unwrap();
    let (start, _) = file
        .section_by_name(".text.copy")
        .unwrap()
        .file_range()
        .unwrap();
    let mut bytes = whole.to_vec();
    bytes[usize::try_from(start).unwrap()..][..2].copy_from_slice(&[0xff, 0x7f]);
    assert_eq!(
        rewrite(&bytes, 90, "copy").unwrap_err(),
        Refusal::Unknown("opcode 0xfff".into())
    );
    assert!(rewrite(&bytes, 90, "loaded").is_ok());
}
