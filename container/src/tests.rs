//! Images made by hand. Those that the real tools make are read in the toolchain tests.

use super::fatbin::{HEADER_BYTES, field, flag, put};
use super::*;

fn ptx(target: &str) -> String {
    format!("// .target sm_10\n/* .target sm_20 */\n.version 8.0\n.target {target}, debug\n")
}

fn packed(target: &str) -> Vec<u8> {
    pack(&ptx(target), &CompileOptions::default()).unwrap()
}

/// One fatbin with the entries of all.
fn merged(fatbins: &[Vec<u8>]) -> Vec<u8> {
    let mut all = fatbins[0][..HEADER_BYTES].to_vec();
    all.extend(fatbins.iter().flat_map(|fatbin| &fatbin[HEADER_BYTES..]));
    let length = all.len() - HEADER_BYTES;
    put(&mut all, 8, 8, length as u64);
    all
}

/// A fatbin of one entry for `target` with other contents.
fn with_payload(target: &str, kind: u64, payload: &[u8]) -> Vec<u8> {
    let mut fatbin = packed(target);
    let header = Fields(&fatbin)
        .u32(HEADER_BYTES + field::HEADER_SIZE)
        .unwrap();
    fatbin.truncate(HEADER_BYTES + header as usize);
    fatbin.extend(payload);
    put(&mut fatbin[HEADER_BYTES..], field::KIND, 2, kind);
    put(
        &mut fatbin[HEADER_BYTES..],
        field::PADDED_SIZE,
        8,
        payload.len() as u64,
    );
    merged(&[fatbin])
}

fn compressed(method: u64, claimed_size: u64) -> Vec<u8> {
    let text = ptx("sm_90");
    let payload = match method {
        flag::LZ4 => lz4_flex::block::compress(text.as_bytes()),
        _ => zstd::bulk::compress(text.as_bytes(), 1).unwrap(),
    };
    claiming(method, &payload, claimed_size)
}

fn claiming(method: u64, payload: &[u8], claimed_size: u64) -> Vec<u8> {
    let mut fatbin = with_payload("sm_90", 1, payload);
    let entry = &mut fatbin[HEADER_BYTES..];
    put(entry, field::FLAGS, 8, method);
    put(entry, field::COMPRESSED_SIZE, 4, payload.len() as u64);
    put(entry, field::PLAIN_SIZE, 8, claimed_size);
    fatbin
}

/// A cubin's header, in the layout of CUDA 12.
fn elf_header() -> Vec<u8> {
    let mut elf = vec![0; 64];
    elf[..9].copy_from_slice(b"\x7fELF\x02\x01\x01\x33\x07");
    put(&mut elf, 18, 2, object::elf::EM_CUDA.0.into());
    elf
}

/// A fatbin of machine code that is only an ELF header.
fn machine_code(target: &str, virtual_sm: u64) -> Vec<u8> {
    let mut elf = elf_header();
    let sm = Target::parse(target).unwrap().sm;
    put(&mut elf, 48, 4, virtual_sm << 16 | u64::from(sm));
    with_payload(target, 2, &elf)
}

fn outcome(image: &[u8], sm: u32) -> String {
    select(image, sm).map_or_else(|error| error.to_string(), |found| found.target.to_string())
}

#[test]
fn newest_usable_ptx_is_chosen() {
    let image = merged(&["sm_80", "sm_90", "sm_90a", "sm_100f"].map(packed));
    for (sm, expected) in [(86, "80"), (90, "90a"), (103, "100f"), (120, "90")] {
        assert_eq!(outcome(&image, sm), expected);
    }
    assert_eq!(
        outcome(&image, 75),
        "no code for sm_75; build with -arch=sm_75"
    );
}

#[test]
fn machine_code_needs_the_ptx_that_it_came_from() {
    let texts = merged(&["sm_75", "sm_86"].map(packed));
    assert_eq!(
        outcome(&merged(&[machine_code("sm_80", 75), texts.clone()]), 86),
        "75"
    );
    let image = merged(&[machine_code("sm_80", 80), texts]);
    assert_eq!(
        outcome(&image, 86),
        "runs code built from compute_80 but has PTX only for compute_75; \
         build with -gencode arch=compute_80,code=compute_80 as well"
    );
    assert_eq!(outcome(&image, 90), "86");
    assert_eq!(select(&image, None).unwrap().target.sm, 75);
}

#[test]
fn images_without_ptx_say_why() {
    assert!(outcome(&machine_code("sm_90a", 90), 90).contains("code=compute_90a"));
    assert!(outcome(&with_payload("sm_90", 8, b"IR"), 90).contains("-dlto"));
    assert!(outcome(b"hello", 90).contains("nor PTX"));
}

#[test]
fn tile_kernels_get_no_advice_and_keep_their_machine_code() {
    let tiles = with_payload("sm_90", 0x80, b"\x7fTileIR\0");
    let compiled = merged(&[machine_code("sm_90", 90), tiles.clone()]);
    for image in [&tiles, &compiled] {
        for sm in [None, Some(90), Some(100)] {
            assert_eq!(select(image, sm).unwrap_err(), Error::Tile);
        }
    }
    assert_eq!(choose(&compiled, 90).unwrap().kind, Kind::Cubin);
}

#[test]
fn compressed_entries_must_have_their_stated_size() {
    let size = ptx("sm_90").len() as u64;
    for method in [flag::LZ4, flag::ZSTD] {
        assert_eq!(
            select(&compressed(method, size), 90).unwrap().ptx,
            ptx("sm_90")
        );
        for wrong in [size - 1, size + 1, ANY_RATIO_BYTES as u64] {
            assert!(outcome(&compressed(method, wrong), 90).starts_with("damaged"));
        }
        assert!(outcome(&compressed(method, u64::MAX), 90).contains("over the limit"));
    }
}

/// A zstd frame with a window of `1 << window_bits` bytes, and `count` copies of one block.
fn zstd_frame(window_bits: u8, block: &[u8], count: usize) -> Vec<u8> {
    let header = [0x28, 0xb5, 0x2f, 0xfd, 0, (window_bits - 10) << 3];
    [&header[..], &block.repeat(count), &[1, 0, 0]].concat()
}

#[test]
fn decompression_bombs_are_refused() {
    let run_of_128_kib = [2, 0, 0x10, b' '];
    let gibibyte = zstd_frame(17, &run_of_128_kib, 8192);
    assert_eq!(
        outcome(&claiming(flag::ZSTD, &gibibyte, 1 << 30), 90),
        "a decompressed entry has 1073741824 bytes, over the limit of 33554432"
    );

    // Decoding ends at the stated size, whatever window the frame asks for and however much
    // its blocks expand: here one block of 32,000 matches, of 64 KiB each.
    let unlimited = zstd_frame(40, &run_of_128_kib, 8192);
    let matches = [&[0, 0xfd, 0, 0x54, 0, 0, 52][..], &[0; 64_000], &[1]].concat();
    let header = (matches.len() << 3 | 4).to_le_bytes();
    let blocks = [&run_of_128_kib[..], &header[..3], &matches].concat();
    let expanding = zstd_frame(17, &blocks, 1);
    for (frame, stated, cause) in [
        (&gibibyte, 100, "too small"),
        (&unlimited, 100, "too much memory"),
        (&expanding, 1 << 20, "too small"),
    ] {
        let outcome = outcome(&claiming(flag::ZSTD, frame, stated), 90);
        assert!(outcome.contains(cause), "{outcome}");
    }
}

/// A cubin with `count` sections that all have the name and the contents `text`.
fn overlapping(text: &[u8], count: u64) -> Vec<u8> {
    let (mut elf, mut section) = (elf_header(), [0; 64]);
    put(&mut section, 4, 4, object::elf::SHT_STRTAB.0.into());
    put(&mut section, 24, 8, 64 + 64 * count);
    put(&mut section, 32, 8, text.len() as u64);
    for (offset, value) in [(40, 64), (58, 64), (60, count), (62, 1)] {
        put(&mut elf, offset, 2, value);
    }
    (0..count).for_each(|_| elf.extend(section));
    [&elf, text].concat()
}

#[test]
fn overlapping_sections_are_not_read_over_and_over() {
    let long = [&[b'a'; 1 << 20][..], b"\0"].concat();
    assert!(outcome(&overlapping(&long, 2), 0).starts_with("machine code only"));
    assert!(outcome(&overlapping(&long, 60_000), 0).contains("overlap"));

    let units = overlapping(&[b".nv_debug_ptx_txt.1\0", &long[..]].concat(), 60_000);
    assert_eq!(Cubin::parse(&units).unwrap().linked_ptx(), None);
}

#[test]
fn damage_is_an_error_and_never_a_panic() {
    let size = ptx("sm_90").len() as u64;
    let parts = [
        machine_code("sm_90", 90),
        compressed(flag::ZSTD, size),
        compressed(flag::LZ4, size),
    ];
    for image in [merged(&parts), parts[2].clone()] {
        for at in 0..image.len() {
            assert!(select(&image[..at], 90).is_err());
            for byte in [0, 0x7f, 0xff] {
                let mut damaged = image.clone();
                damaged[at] = byte;
                assert!(!outcome(&damaged, 90).is_empty());
            }
        }
    }
}

#[test]
fn measuring_never_asks_for_bytes_past_the_end() {
    let fatbin = packed("sm_90");
    let cubin = machine_code("sm_90", 90);
    for (image, expected) in [
        (&fatbin[..], Extent::Total(fatbin.len())),
        (&cubin[cubin.len() - 64..], Extent::Total(64)),
        (b"\0", Extent::UntilNul),
        (b"P\0", Extent::UntilNul),
    ] {
        let mut known = extent(&[]).unwrap();
        while let Extent::AtLeast(length) = known {
            known = extent(&image[..length]).unwrap();
        }
        assert_eq!(known, expected);
    }
}

#[test]
fn padded_fatbins_are_all_found() {
    let run = [packed("sm_80"), vec![0; 24], packed("sm_90")].concat();
    let images = embedded(&run).unwrap();
    let targets: Vec<_> = images
        .iter()
        .map(|found| outcome(found.image, 90))
        .collect();
    assert_eq!(targets, ["80", "90"]);
}

#[test]
fn options_survive_packing() {
    let options =
        CompileOptions::parse("-maxrregcount 40 -v -arch sm_90a -dlcm cg -fmad false -O1 -c k.ptx");
    assert_eq!(
        options.command_line(),
        "-dlcm cg -maxrregcount=40 -O1 --fmad=false --compile-only"
    );
    assert_eq!(
        select(&pack(&ptx("sm_90a"), &options).unwrap(), 90)
            .unwrap()
            .options,
        options
    );
}

#[test]
fn the_compiler_gets_no_threads_of_its_own() {
    for words in ["-split-compile 4 -O2", "--split-compile=0 -O2"] {
        assert_eq!(CompileOptions::parse(words).command_line(), "-O2");
    }
}

#[test]
fn a_version_is_lowered_but_never_raised() {
    let mut selected = select(ptx("sm_90").as_bytes(), 90).unwrap();
    selected.limit_version((9, 0));
    assert_eq!(selected.ptx, ptx("sm_90"));
    selected.limit_version((7, 8));
    assert_eq!(selected.ptx, ptx("sm_90").replace("8.0", "7.8"));
}
