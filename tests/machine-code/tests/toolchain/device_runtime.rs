//! Modules that are linked with CUDA's device runtime, whose code must be neither read nor changed.

use std::path::Path;

use gpusafe_container::Cubin;
use gpusafe_machine_code_tests::{nvdisasm, survey};
use gpusafe_sass::{Offline, Options, Refusal, rewrite};
use gpusafe_suite::nvcc::{Build, Nvcc};
use object::{Object, ObjectSection, ObjectSymbol};

const PARENT: &str = "_Z7look_upPKiPi";

fn linked() -> &'static [u8] {
    static BUILT: std::sync::OnceLock<Vec<u8>> = std::sync::OnceLock::new();
    BUILT.get_or_init(|| {
        let program = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../bugs/local/use-after-return-across-units");
        let build = Build {
            output: Path::new(env!("CARGO_TARGET_TMPDIR")).join("linked.cubin"),
            sources: ["cu", "part.cu"]
                .map(|end| program.with_extension(end))
                .into(),
            flags: ["-rdc=true", "-dlink", "-cubin"].map(str::to_owned).into(),
        };
        Nvcc::find().unwrap().build(&build).unwrap();
        std::fs::read(build.output).unwrap()
    })
}

fn in_module() -> Options {
    Options {
        in_module: true,
        ..Options::default()
    }
}

#[test]
fn only_a_kernel_that_calls_it_must_stay_in_its_module_and_its_own_are_refused() {
    let (mut alone, mut inside) = (Vec::new(), Vec::new());
    for kernel in Cubin::parse(linked()).unwrap().kernels().unwrap() {
        let outcomes = [
            (survey::rewrite(linked(), 90, &kernel.name), &mut alone),
            (
                rewrite(linked(), 90, &kernel.name, &in_module(), &mut Offline),
                &mut inside,
            ),
        ];
        for (outcome, checked) in outcomes {
            match outcome {
                Ok(_) => checked.push(kernel.name.clone()),
                Err(refusal) => assert_eq!(refusal, Refusal::DeviceRuntime),
            }
        }
    }
    inside.sort();
    assert_eq!(alone, ["_Z7add_onePi"]);
    assert_eq!(inside, ["_Z7add_onePi", PARENT]);
}

#[test]
fn a_kernel_that_is_added_leaves_all_other_code_as_it_was() {
    let add = |cubin: &[u8], name| rewrite(cubin, 90, name, &in_module(), &mut Offline).unwrap();
    let both = add(&add(linked(), "_Z7add_onePi").cubin, PARENT);
    assert!(both.plan.has_checks());
    let [old, new] = [linked(), &both.cubin].map(|cubin| object::File::parse(cubin).unwrap());
    for section in old.sections() {
        let name = section.name().unwrap();
        let grows = [".nv.info", ".nv.callgraph"].contains(&name) || name.ends_with("tab");
        let same = new.section_by_name(name).unwrap();
        assert!(grows || same.data() == section.data(), "{name}");
    }
    for (before, after) in old.symbols().zip(new.symbols()) {
        let home = |file: &object::File<'_>, symbol: &object::Symbol<'_, '_>| {
            let section = file.section_by_index(symbol.section_index()?).unwrap();
            Some((
                symbol.name().unwrap().to_owned(),
                section.name().unwrap().to_owned(),
            ))
        };
        assert_eq!(home(&old, &before), home(&new, &after));
    }

    let name = gpusafe_plan::name_in_module(PARENT, 0);
    let symbol = new.symbol_by_name(&name).unwrap().index().0;
    let listing = nvdisasm::function(&both.cubin, symbol).unwrap();
    assert_eq!(listing.matches(".section\t.text.").count(), 1);
    for reference in [
        "`(__cudaCDP2LaunchDeviceV2)",
        "_Z7add_onePi",
        &format!("32@lo(({name}"),
    ] {
        assert!(listing.contains(reference), "{reference} in {listing}");
    }
}
