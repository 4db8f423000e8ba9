//! Any image, as the runtime measures it and picks its code, and as `gpusafectl instrument` does.
#![no_main]

use gpusafe_container::{Extent, choose, embedded, extent, pack, select};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut known = 0;
    while let Some(Ok(Extent::AtLeast(length))) = file.get(..known).map(extent) {
        assert!(length > known, "measuring would never end");
        known = length;
    }
    for found in embedded(file).unwrap_or_default() {
        let _ = choose(found.image, 90);
        for device in [Some(90), None] {
            if let Ok(mut selected) = select(found.image, device) {
                selected.limit_version((8, 0));
                let _ = pack(&selected.ptx, &selected.options);
            }
        }
    }
});
