//! The functions that machine code calls in place of `malloc` and `free`.

use std::process::Command;

use gpusafe_container::Cubin;
use gpusafe_machine_code_tests::nvdisasm;
use gpusafe_ptx::device::heap_module;
use gpusafe_suite::nvcc::find_tool;
use gpusafe_uapi::device::DEFAULT_METADATA_ADDRESS;

#[test]
fn they_need_no_constants_of_their_own_and_few_registers() {
    for sm in [90, 80] {
        let folder = tempfile::tempdir().unwrap();
        let ptx = heap_module::ptx(DEFAULT_METADATA_ADDRESS, sm, (9, 0));
        std::fs::write(folder.path().join("heap.ptx"), ptx).unwrap();
        for (tool, arguments) in [
            ("ptxas", "-c heap.ptx -o heap.o"),
            ("nvlink", "heap.o -o heap.cubin"),
        ] {
            let mut command = Command::new(find_tool(tool).unwrap());
            let command = command
                .arg(format!("-arch=sm_{sm}"))
                .args(arguments.split(' '));
            assert!(command.current_dir(&folder).status().unwrap().success());
        }
        let cubin = std::fs::read(folder.path().join("heap.cubin")).unwrap();
        let listing = nvdisasm::cubin(&cubin).unwrap();
        let banks = listing.split(" c[").skip(1).map(|rest| &rest[..3]);
        assert_eq!(Vec::from_iter(banks.filter(|&bank| bank != "0x0")), [""; 0]);
        let cubin = Cubin::parse(&cubin).unwrap();
        assert!(!cubin.has_constant_data());
        assert!(cubin.kernels().unwrap()[0].registers <= 32);
    }
}
