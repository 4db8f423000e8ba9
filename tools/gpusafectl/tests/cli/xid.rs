//! `gpusafectl xid`.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::{Installation, Outcome};

const LOG: &str = "\
[51.02] NVRM: GPU at PCI:0000:17:00: GPU-5e1f
[51.03] NVRM: Xid (PCI:0000:17:00): 31, pid=77, name=fit, Ch 00000004, intr 00000000. MMU Fault: \
ENGINE CE2 HUBCLIENT_CE0 faulted @ 0x2_00a01000. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ
[58.40] nvme0: queue full
[60.77] NVRM: Xid (PCI:0000:65:00): 48, An uncorrectable double bit error
";

fn explain(log: &[u8], flags: &[&str]) -> Outcome {
    let installation = Installation::new();
    fs::write(installation.path("log"), log).unwrap();
    let mut command = installation.gpusafectl(&["xid"]);
    Outcome::of(
        command
            .args(flags)
            .stdin(File::open(installation.path("log")).unwrap()),
    )
}

#[test]
fn json_is_the_same_however_the_log_was_saved() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let journal = LOG
        .lines()
        .map(|line| format!("{}\n", json!({"MESSAGE": line, "Z": 1})));
    let expected = explain(LOG.as_bytes(), &["--json", "log"])
        .expect(0, "")
        .stdout;
    for saved in [
        LOG.trim_end().into(),
        LOG.replace('\n', "\r\n").into_bytes(),
        LOG.replace('\n', "\r").into_bytes(),
        LOG.replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m").into_bytes(),
        LOG.replace("queue", &"q".repeat(1 << 17)).into_bytes(),
        LOG.replace("[60.77]", &"\0".repeat(1 << 17)).into_bytes(),
        [b"\xe9", LOG.as_bytes()].concat(),
        utf16(&format!("\u{feff}{LOG}")),
        journal.collect::<String>().into_bytes(),
    ] {
        assert_eq!(explain(&saved, &["--json"]).stdout, expected);
    }
    let fields = expected.lines().map(|line| {
        let object: Value = serde_json::from_str(line).unwrap();
        json!(["xid", "pci", "pid", "address", "uuid"].map(|key| object.get(key).unwrap()))
    });
    assert_eq!(
        fields.collect::<Vec<_>>(),
        [
            json!([31, "0000:17:00", 77, "0x200a01000", "GPU-5e1f"]),
            json!([48, "0000:65:00", null, null, null]),
        ]
    );
}

#[test]
fn text_names_the_cause() {
    explain(LOG.as_bytes(), &["-"])
        .expect(
            0,
            "line 2: Xid 31 on GPU 0000:17:00: GPU memory page fault, read at 0x200a01000",
        )
        .expect(
            0,
            "ECC error\n    Points to the hardware.\n    Drain the GPU",
        )
        .expect(0, "2 Xids in 4 lines");
    explain(b"", &[]).expect(0, "0 Xids in 0 lines");
}

#[test]
fn a_name_cannot_drive_the_terminal_through_json() {
    let name = "\u{9b}2J\u{202e}";
    let log = LOG.replace("fit", name);
    let stdout = explain(log.as_bytes(), &["--json"]).stdout;
    assert!(stdout.is_ascii(), "{stdout:?}");
    let first: Value = serde_json::from_str(stdout.lines().next().unwrap()).unwrap();
    assert_eq!(first["name"], name);
}

#[test]
fn what_cannot_be_read_is_named() {
    explain(b"", &["absent"]).expect(1, "cannot read absent");
    explain(b"\x1f\x8b\x08", &["log"]).expect(1, "zcat");
    explain(b"\nNVRM: Xid (PCI:0000:1", &[]).expect(0, "line 2 has an Xid that cannot be read");
}
