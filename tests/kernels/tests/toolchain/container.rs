//! Images as the real tools make them.

use std::fs;
use std::process::Command;

use gpusafe_container::{self as container, Caller, Cubin, Error, Extent, Target};
use gpusafe_ptx::{Options, SourceLine, instrument};
use gpusafe_suite::nvcc::{ARCH, find_tool};

use crate::tools::{assemble, cached, compile};

const SOURCE: &str = r#"extern "C" __global__ void scale(float *a) { a[threadIdx.x] *= 2; }
int main() {}"#;

fn target(name: &str) -> Target {
    Target::parse(name).unwrap()
}

#[test]
fn every_compression_gives_the_ptx_its_options_and_registers() {
    for mode in ["none", "speed", "size"] {
        let flags = format!(
            "-fatbin --compress-mode={mode} -arch=sm_90a -maxrregcount=40 --fmad=false -Xptxas=-dlcm=cg"
        );
        let selected = container::select(&compile(mode, SOURCE, &flags).unwrap(), 90).unwrap();
        assert_eq!(selected.target, target("sm_90a"));
        assert!(selected.ptx.contains(".entry scale") && selected.ptx.contains(".loc"));
        assert_eq!(
            selected.options.command_line(),
            "-dlcm=cg -maxrregcount=40 --generate-line-info --fmad=false"
        );
        assert!((4..=40).contains(&selected.registers["scale"]));
    }
}

#[test]
fn machine_code_is_matched_with_the_ptx_that_it_came_from() {
    let flags = "-fatbin -gencode=arch=compute_80,code=[sm_90,compute_80] -gencode=arch=compute_90,code=compute_90";
    let fatbin = compile("older", SOURCE, flags).unwrap();
    assert_eq!(
        container::select(&fatbin, 90).unwrap().target,
        target("sm_80")
    );
    assert_eq!(
        container::select(&fatbin, 100).unwrap().target,
        target("sm_90")
    );
    assert_eq!(
        container::select(&fatbin, 75).unwrap_err(),
        Error::NoCode(75)
    );
}

#[test]
fn a_cubin_with_line_information_holds_its_ptx() {
    let cubin = compile("cubin", SOURCE, "-cubin -arch=sm_90a -maxrregcount=40").unwrap();
    assert_eq!(container::extent(&cubin), Ok(Extent::Total(cubin.len())));
    assert_eq!(Cubin::parse(&cubin).unwrap().target(), target("sm_90a"));
    let selected = container::select(&cubin, 90).unwrap();
    assert_eq!(
        selected.options.command_line(),
        "-maxrregcount=40 --generate-line-info"
    );
    assemble(&selected.ptx, &selected.options).unwrap();
}

#[test]
fn a_linked_cubin_gives_its_ptx_only_if_every_unit_left_it() {
    let link = |name: &str, second_flags: &str| {
        let units = ["", second_flags].into_iter().zip(["first", "second"]);
        let mut nvlink = Command::new(find_tool("nvlink").unwrap());
        for (flags, kernel) in units {
            let file = format!("{name}-{kernel}.cubin");
            let flags = format!("-cubin -rdc=true -maxrregcount=40{flags}");
            compile(&file, &SOURCE.replace("scale", kernel), &flags).unwrap();
            nvlink.arg(cached(file));
        }
        let status = nvlink.args([ARCH, "-o"]).arg(cached(name)).status();
        assert!(status.unwrap().success());
        Cubin::parse(&fs::read(cached(name)).unwrap())
            .unwrap()
            .linked_ptx()
    };
    let (units, options) = link("whole", "").unwrap();
    assert!(options.relocatable && options.command_line().contains("-maxrregcount=40"));
    assert_eq!(units.len(), 2);
    for unit in units {
        assemble(&unit, &options).unwrap();
    }
    assert!(link("partial", " -gencode arch=compute_90,code=sm_90").is_none());
}

#[test]
fn a_linked_program_keeps_its_ptx_in_its_units() {
    let program = compile("linked", SOURCE, "-rdc=true").unwrap();
    let images = container::embedded(&program).unwrap();
    let [linked, unit] = images[..] else {
        panic!("{} images", images.len())
    };
    assert!(!linked.unit && unit.unit);
    assert_eq!(
        container::select(linked.image, 90).unwrap_err(),
        Error::MachineCodeOnly(target("sm_90"))
    );
    assert!(
        container::select(unit.image, 90)
            .unwrap()
            .options
            .relocatable
    );
}

#[test]
fn the_ptx_of_a_cubin_gets_its_source_lines_back() {
    let source = "__device__ int inner(int *a, int i) {
            return a[i];
        }
        __device__ int outer(int *a) { return inner(a, threadIdx.x) + 1; }
        __device__ __noinline__ void apart(int *a) { a[threadIdx.y] = 3; }
        __global__ void first(int *a, int *b) {
            int value = outer(a);
            b[value] = 1;
        }
        __global__ void second(int *a, int *b) {
            atomicAdd(b, 2);
            apart(a);
            a[7] = outer(b);
        }";
    let sites = |flags: &str| {
        let image = compile(&format!("lines{flags}"), source, flags).unwrap();
        let selected = container::select(&image, 90).unwrap();
        let instrumented = instrument(&selected.ptx, &Options::default()).unwrap();
        assemble(&instrumented.ptx, &selected.options).unwrap();
        let place = |at: SourceLine| (at.file.replace(flags, ""), at.line);
        let sites = instrumented.plan.sites.into_iter();
        Vec::from_iter(sites.map(|site| Vec::from_iter(site.lines.into_iter().map(place))))
    };
    let original = sites("-ptx");
    assert!(original.iter().any(|lines| lines.len() == 3));
    assert_eq!(sites("-cubin"), original);
}

#[test]
fn a_kernel_can_be_given_more_registers_than_it_uses() {
    for sm in [80, 90] {
        let ptx = format!(
            ".version 8.0\n.target sm_{sm}\n.address_size 64
            .entry a() {{ ret; }} .entry b() {{ ret; }} .entry c() {{ ret; }}"
        );
        let before = assemble(&ptx, &Default::default()).unwrap();
        let mut cubin = before.clone();
        let least = [("a".into(), 72), ("b".into(), 1)].into();
        container::raise_registers(&mut cubin, &least).unwrap();
        let mut expected = Cubin::parse(&before).unwrap().kernels().unwrap();
        for kernel in expected.iter_mut().filter(|kernel| kernel.name == "a") {
            kernel.registers = 72;
        }
        assert_eq!(Cubin::parse(&cubin).unwrap().kernels().unwrap(), expected);

        let file = cached(format!("raised-{sm}.cubin"));
        fs::write(&file, cubin).unwrap();
        let mut dump = Command::new(find_tool("nvdisasm").unwrap());
        let listing = String::from_utf8(dump.arg(file).output().unwrap().stdout).unwrap();
        let count = "index@(a)\n        /*";
        let mut values = listing.split(count).filter_map(|rest| rest.lines().next());
        assert!(values.any(|line| line.ends_with("0x00000048")), "{listing}");
    }
}

#[test]
fn machine_code_that_frees_is_found_in_a_program_unless_it_has_ptx() {
    const FREES: &str = r#"extern "C" __global__ void release(void *block) { free(block); }
    int main() {}"#;
    const WITHOUT_PTX: &str = "-gencode arch=compute_90,code=sm_90";
    let callers = |name: &str, source, flags: &str| {
        let found = Caller::in_file(&compile(name, source, flags).unwrap(), 90, "free");
        Vec::from_iter(
            (found.iter()).map(|caller| (caller.kernels.join(" "), caller.is_linked_with_ptx)),
        )
    };
    let whole = [("release".to_owned(), false)];
    assert_eq!(callers("no-free", SOURCE, WITHOUT_PTX), []);
    assert_eq!(callers("free", FREES, WITHOUT_PTX), whole);
    assert_eq!(callers("free-ptx", FREES, ARCH), []);
    let linked = format!("-rdc=true {WITHOUT_PTX}");
    assert_eq!(callers("free-linked", FREES, &linked), whole);
    let linked_ptx = format!("-rdc=true {ARCH}");
    assert_eq!(callers("free-linked-ptx", FREES, &linked_ptx), []);

    let unit = "__device__ void release(void *block) { free(block); }";
    let object = cached("free-unit.o");
    fs::write(
        &object,
        compile("free-unit", unit, &format!("-c {linked}")).unwrap(),
    )
    .unwrap();
    let caller = "__device__ void release(void *); __global__ void k(void *a) { release(a); }
    int main() {}";
    let flags = format!("{linked_ptx} {}", object.display());
    assert_eq!(
        callers("free-mixed", caller, &flags),
        [(String::new(), true)]
    );
}
