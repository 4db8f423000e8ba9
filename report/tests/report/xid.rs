//! The spellings of Xid lines, from old drivers to new.

use gpusafe_report::xid::{Blame, Line, Xid};

const FAULT: &str = "intr 00000000. MMU Fault: ENGINE GRAPHICS GPC2 GPCCLIENT_T1_3 faulted @ \
    0x7e21_0004f000. Fault is of type FAULT_PTE ACCESS_TYPE_VIRT_WRITE";

fn after_number(text: &str) -> Xid {
    Xid::parse(&format!("NVRM: Xid (PCI:0000:a1:00): 31, {text}")).unwrap()
}

#[test]
fn a_page_fault_is_read_in_full_after_any_prefix() {
    for prefix in [
        "",
        "[   77.250913] ",
        "<4>[Sun Jan  4 23:01:09 2026] ",
        "Jan 04 23:01:09 gpu-7 kernel: ",
        "4,981,77250913,-,caller=T12;",
        "kern  :warn  : 2026-01-04T23:01:09,250913+01:00 ",
    ] {
        let line = format!(
            "{prefix}NVRM: Xid (PCI:0002:A1:00): 31, pid=918, name=md, channel 0x0000001c, {FAULT}\r\n"
        );
        let xid = Xid::parse(&line).unwrap();
        assert_eq!(
            xid.to_string(),
            "Xid 31 on GPU 0002:a1:00: GPU memory page fault, write at 0x7e210004f000, pid 918 (md)"
        );
        assert_eq!(xid.channel, Some(0x1c));
        assert_eq!(xid.fault.as_deref(), Some("FAULT_PTE"));
        assert_eq!(xid.access.as_deref(), Some("VIRT_WRITE"));
        assert_eq!(xid.message, format!("channel 0x0000001c, {FAULT}"));
    }
}

#[test]
fn the_process_is_read_in_every_spelling() {
    for (text, pid, name) in [
        ("Ch 00000010, engmask 00000101", None, None),
        ("pid=12, Ch 00000010", Some(12), None),
        ("pid='12', name=a b, Ch 00000010", Some(12), Some("a b")),
        ("pid='<unknown>', name=<unknown>, Ch 00000010", None, None),
        ("pid=0, name=, Ch 00000010", None, None),
        (
            "pid=12, name=ns::[w, 3], Ch 00000010",
            Some(12),
            Some("ns::[w, 3]"),
        ),
        (
            "pid=12, name=x, Ch 1, pid=1, Ch 00000010",
            Some(12),
            Some("x, Ch 1, pid=1"),
        ),
    ] {
        let xid = after_number(text);
        assert_eq!((xid.pid, xid.name.as_deref()), (pid, name), "{text}");
        assert_eq!((xid.channel, xid.address), (Some(0x10), None), "{text}");
    }
}

#[test]
fn a_name_cannot_forge_an_address_or_drive_a_terminal() {
    let xid = after_number(&format!(
        "pid=5, name=faulted @ 0x1_00000000\x1b[2J, Ch 00000001, {FAULT}"
    ));
    assert_eq!(xid.address, Some(0x7e21_0004_f000));
    assert!(!xid.to_string().contains('\x1b'));
}

#[test]
fn a_cut_line_never_gives_a_wrong_address() {
    let line = format!("NVRM: Xid (PCI:0000:a1:00): 31, pid=9, name=größe, Ch 00000001, {FAULT}");
    for (end, _) in line.char_indices() {
        let address = Xid::parse(&line[..end]).and_then(|xid| xid.address);
        assert!(matches!(address, None | Some(0x7e21_0004_f000)), "{end}");
    }
}

#[test]
fn gpus_are_read_in_every_spelling() {
    for (place, instance) in [
        ("0000:c4:00", None),
        ("PCI:00000000:C4:00.0", None),
        ("PCI:0000:c4:00 GPU-I:05", Some(5)),
        ("PCI:0000:c4:00 GPU-I:11 GPU-CI:02", Some(11)),
    ] {
        let xid = Xid::parse(&format!("NVRM: Xid ({place}): 94, Contained: SM")).unwrap();
        assert_eq!(xid.pci.to_string(), "0000:c4:00");
        assert_eq!(
            (xid.gpu_instance, xid.meaning().blame),
            (instance, Blame::Hardware)
        );
    }
    let (pci, uuid) = ("0000:c4:00".parse().unwrap(), "GPU-0a1b-2c".to_owned());
    let named = Line::parse("[9.1] NVRM: GPU at PCI:0000:c4:00: GPU-0a1b-2c");
    assert_eq!(named, Some(Line::Gpu { pci, uuid }));
}

#[test]
fn each_member_of_a_family_in_the_drivers_header_is_explained() {
    for (numbers, title) in [
        (&[39, 70, 85, 126, 135][..], "copy engine error"),
        (&[47, 65, 73, 142], "video encoder error"),
        (&[74, 144, 150, 155], "NVLink error"),
    ] {
        for &xid in numbers {
            assert_eq!(
                Xid {
                    xid,
                    ..after_number("")
                }
                .meaning()
                .title,
                title
            );
        }
    }
}

#[test]
fn every_xid_of_driver_595_is_explained() {
    let meaning = |xid| {
        Xid {
            xid,
            ..after_number("")
        }
        .meaning()
    };
    // Those of `nverror.h`, less the reserved and the unused.
    let numbers = [
        13..=14,
        16..=16,
        19..=23,
        27..=29,
        31..=36,
        39..=45,
        47..=48,
        58..=65,
        68..=90,
        92..=105,
        108..=108,
        110..=110,
        119..=151,
        154..=176,
    ];
    for xid in numbers.into_iter().flatten() {
        assert_ne!(meaning(xid), meaning(u32::MAX), "{xid}");
    }
    assert_eq!(meaning(151).blame, Blame::Driver);
    for xid in [159, 162, 166, 168, 170, 175, 176] {
        assert_eq!(meaning(xid).blame, Blame::Hardware, "{xid}");
    }
}

#[test]
fn other_lines_are_no_xids() {
    for line in [
        "usb 1-1: new device",
        "NVRM: GPU 0000:c4:00.0: GPU has fallen off the bus.",
        "nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 12028, Non-fatal",
        "sudo: COMMAND=/bin/grep NVRM: Xid (PCI kern.log",
        "NVRM: Xid (PCI:0000:c4:00): 99999999999, Ch 00000001",
    ] {
        assert_eq!(Line::parse(line), None, "{line}");
    }
}

#[test]
fn json_keeps_an_xid_whole() {
    let xid = after_number(&format!("Ch 00000001, {FAULT}"));
    let json = serde_json::to_value(&xid).unwrap();
    assert_eq!(json["address"], "0x7e210004f000");
    assert_eq!(serde_json::from_value::<Xid>(json).unwrap(), xid);
}
