//! The exact text, JSON and SARIF.

use serde_json::{Value, json};

use super::*;

fn printed(format: Format, finding: Finding) -> String {
    log_of(in_format(format), |reporter| {
        reporter.report(finding);
    })
}

#[test]
fn an_exact_finding() {
    let mut finding = overflow(14);
    finding.stack.splice(0..0, stack("scale(float*, int)", 12));
    assert_eq!(
        printed(Format::Text, finding),
        "\
==PID== ERROR: gpusafe: out-of-bounds write of 4 bytes in global memory
    at scale(float*, int) scale.cu:14, thread (232,0,0) of block (3,0,0)
    0x0a060729afa0 is 0 bytes after a 4000-byte allocation, made at:
      #0 prepare() scale.cu:31
    launched at:
      #0 main scale.cu:35
"
    );
}

#[test]
fn a_fault_is_known_to_the_page() {
    assert_eq!(
        printed(Format::Text, fault(&["_Z5scalePfi", "f"])),
        "\
==PID== ERROR: gpusafe: out-of-bounds write in global memory
    the faulting page 0x0a060729b000 is 96 to 4191 bytes after a 4000-byte allocation, made at:
      #0 prepare() scale.cu:31
    by one of these launches, the likeliest first:
      scale(float*, int)
        #0 main scale.cu:35
      f
        #0 main scale.cu:35
"
    );
}

#[test]
fn a_double_free_shows_all_three_stacks() {
    let bare = Frame {
        file: None,
        ..stack("main", 0).remove(0)
    };
    let finding = Finding {
        address: Some(BASE),
        origin: Origin::Call {
            name: "cuMemFree".into(),
        },
        object: overflow(0).object.map(|object| Object {
            freed: stack("drop()", 40),
            ..object
        }),
        stack: vec![bare],
        ..Finding::new(Kind::DoubleFree, Detector::HostCall)
    };
    assert_eq!(
        printed(Format::Text, finding),
        "\
==PID== ERROR: gpusafe: double-free
    in cuMemFree
    0x0a060729a000 is 0 bytes inside a freed 4000-byte allocation, made at:
      #0 prepare() scale.cu:31
    freed at:
      #0 drop() scale.cu:40
    called at:
      #0 main (/bin/app+0x1234)
"
    );
}

#[test]
fn positions_around_an_object() {
    for (address, words) in [
        (BASE - 1, "is 1 byte before a 4000-byte"),
        (
            BASE + 3998,
            "is 3998 bytes inside, and the access ends 2 bytes after, a 4000-byte",
        ),
        (u64::MAX, "bytes after a 4000-byte"),
    ] {
        let text = printed(
            Format::Text,
            Finding {
                address: Some(address),
                ..overflow(14)
            },
        );
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn the_users_frame_comes_before_the_frameworks() {
    let frame = |function: &str, file: &str| Frame {
        function: Some(function.into()),
        file: Some(file.into()),
        line: Some(7),
        ..Frame::default()
    };
    let finding = || Finding {
        stack: vec![
            frame("forward", "/env/site-packages/torch/nn/linear.py"),
            frame("step", "train.py"),
        ],
        ..Finding::new(Kind::DoubleFree, Detector::HostCall)
    };
    assert_eq!(
        printed(Format::Text, finding()),
        "\
==PID== ERROR: gpusafe: double-free
    called at:
      in your code: #1 step train.py:7
      #0 forward /env/site-packages/torch/nn/linear.py:7
      #1 step train.py:7
"
    );
    let sarif: Value = serde_json::from_str(&printed(Format::Sarif, finding())).unwrap();
    let location = &sarif["runs"][0]["results"][0]["locations"][0]["physicalLocation"];
    assert_eq!(location["artifactLocation"]["uri"], "train.py");
}

#[test]
fn long_names_are_short_in_text_and_whole_in_json() {
    let name = format!("run<Tile<{}int>>(Params)", "Size<128>, ".repeat(400));
    let log = |format| {
        let config = Config {
            stats: true,
            ..in_format(format)
        };
        log_of(config, |reporter| {
            reporter.report(Finding {
                origin: Origin::Kernel(site(&name, 1)),
                stack: stack(&name, 2),
                ..overflow(1)
            });
            reporter.report(fault(&[&name]));
            reporter.finish(&activity(&[(&name, [0, 0, 0, 1])]));
        })
    };
    let text = log(Format::Text);
    assert_eq!(text.matches("run<Tile<...>>(...)").count(), 5, "{text}");
    assert!(!text.contains("Size") && log(Format::Json).contains(&name));
}

/// The summary of kernels of which two cannot be checked, with `notes` and the `reason` for those.
fn summary_of(config: Config, reason: &str, notes: &[&str]) -> String {
    let mut activity = activity(&[
        ("a", [2, 1, 0, 0]),
        ("b", [0, 1, 0, 1]),
        ("_Z1cv", [0, 0, 0, 4]),
        ("d", [0, 0, 0, 4]),
    ]);
    for name in ["_Z1cv", "d"] {
        activity.kernels.get_mut(name).unwrap().reason = Some(reason.into());
    }
    activity.notes.extend(notes.iter().map(|&note| note.into()));
    let text = log_of(config, |reporter| {
        reporter.finish(&activity);
    });
    let totals = "==PID== SUMMARY: gpusafe: 0 findings; 1 of 4 kernels checked exactly, 1 partly, 2 by guard pages only";
    text.strip_prefix(totals).unwrap().into()
}

#[test]
fn a_summary_has_a_second_line_only_for_advice() {
    let brief = |reason, notes| summary_of(Config::default(), reason, notes);
    let (closed, mendable) = (closed_reason("cuBLAS"), "no PTX; build with it");
    assert_eq!(brief(&closed, &[]), "\n");
    assert_eq!(
        summary_of(Config::default(), &format!("{closed} ({mendable})"), &[]),
        "\n"
    );
    assert_eq!(
        brief(&closed, &["guards are coarse"]),
        "; --stats shows 1 note\n"
    );
    assert_eq!(
        brief(mendable, &[]),
        "\n    2 kernels by guard pages only (such as c()): no PTX; build with it\n"
    );
    assert_eq!(
        brief(mendable, &["guards are coarse", "no cache; name one"]),
        "; --stats shows 1 note\n    note: no cache; name one\n"
    );
}

#[test]
fn stats_and_an_unmet_requirement_give_every_reason() {
    let reasons = "
    note: guards are coarse
    2 kernels by guard pages only (such as c()): closed
    1 kernel partly checked (b): no PTX
";
    for (stats, require_checked) in [(true, None), (false, Some(90.0))] {
        let config = Config {
            stats,
            require_checked,
            ..Config::default()
        };
        let text = summary_of(config, "closed", &["guards are coarse"]);
        assert!(text.contains(reasons), "{text}");
    }
}

#[test]
fn a_kernel_counts_as_checked_by_operands_only_if_no_launch_was_left_out() {
    let activity = with_operands(activity(&[("mixed", [0, 0, 0, 1])]), "mixed", 2);
    let activity = with_operands(activity, "whole", 3);
    let summary = |format| {
        log_of(in_format(format), |it| {
            assert_eq!(it.finish(&activity), None)
        })
    };
    assert_eq!(
        summary(Format::Text),
        "\
==PID== SUMMARY: gpusafe: 0 findings; 0 of 2 kernels checked exactly, 1 by operands, 1 partly, 0 by guard pages only
"
    );
    let json: Value = serde_json::from_str(&summary(Format::Json)).unwrap();
    assert_eq!(json["kernels"]["whole"]["operands"], 3);
}

#[test]
fn stats_list_memory_and_every_kernel() {
    let mut activity = with_operands(activity(&[("a", [2, 1, 0, 0])]), "b", 4);
    activity.memory = MemoryStats {
        allocations: 2,
        frees: 1,
        bytes: 3 << 20,
        largest: 2 << 20,
        peak_bytes: 3 << 20,
        peak_overhead: 96,
    };
    let config = Config {
        stats: true,
        ..Config::default()
    };
    assert_eq!(
        log_of(config, |reporter| assert_eq!(
            reporter.finish(&activity),
            None
        )),
        "\
==PID== SUMMARY: gpusafe: 0 findings; 1 of 2 kernels checked exactly, 1 by operands, 0 by guard pages only
    2 allocations of 3.0 MiB in all, the largest 2.0 MiB; 1 freed
    at the peak: 3.0 MiB live, 96 bytes of overhead
     launches    proved     exact  operands    partly   guarded  kernel
            3         2         1         0         0         0  a
            4         0         0         4         0         0  b
            7         2         1         4         0         0  in all
"
    );
}

#[test]
fn json_has_a_version_and_hex_addresses_and_reads_back() {
    let line = printed(Format::Json, overflow(14));
    let value: Value = serde_json::from_str(&line).unwrap();
    assert_eq!(
        [&value["version"], &value["type"]],
        [&json!(1), &json!("finding")]
    );
    assert_eq!(value["address"], "0xa060729afa0");
    assert_eq!(value["origin"]["kernel"]["name"], "scale(float*, int)");
    let record: Record = serde_json::from_str(&line).unwrap();
    assert_eq!(record.to_line(), line);
}

#[test]
fn a_sarif_file_is_one_document_even_without_a_finish() {
    let text = log_of(in_format(Format::Sarif), |reporter| {
        reporter.report(overflow(14));
        reporter.report(fault(&["f", "f"]));
    });
    let document: Value = serde_json::from_str(&text).unwrap();
    let results = &document["runs"][0]["results"];
    assert_eq!(results[0]["ruleId"], "out-of-bounds");
    assert_eq!(
        results[0]["locations"][0]["physicalLocation"],
        json!({ "artifactLocation": { "uri": "scale.cu" }, "region": { "startLine": 14 } })
    );
    assert_eq!(results[1]["stacks"].as_array().unwrap().len(), 2);
}

#[test]
fn a_sarif_result_without_a_source_line_still_has_a_file() {
    let stripped = |file: Option<&str>| Finding {
        stack: vec![Frame {
            file: file.map(str::to_owned),
            ..stack("main", 35).remove(0)
        }],
        ..Finding::new(Kind::DoubleFree, Detector::HostCall)
    };
    for (finding, uri) in [
        (stripped(None), "file:///bin/app"),
        (stripped(Some("")), "file:///bin/app"),
        (
            Finding::new(Kind::WildAccess, Detector::GuardPage),
            "unknown-source",
        ),
    ] {
        let document: Value = serde_json::from_str(&printed(Format::Sarif, finding)).unwrap();
        assert_eq!(
            document["runs"][0]["results"][0]["locations"][0]["physicalLocation"],
            json!({ "artifactLocation": { "uri": uri }, "region": { "startLine": 1 } })
        );
    }
}

/// Whether `new` says all that `old` does. It may have more fields.
fn holds(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            (old.iter()).all(|(key, old)| new.get(key).is_some_and(|new| holds(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| holds(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn a_released_report_of_version_1_reads_whole() {
    for line in include_str!("version-1.jsonl").lines() {
        let again = serde_json::from_str::<Record>(line).unwrap().to_line();
        let [new, old] = [&again, line].map(|it| serde_json::from_str(it).unwrap());
        assert!(holds(&new, &old), "{line}\nbecame\n{again}");
    }
}

#[test]
fn names_cannot_forge_a_finding_or_drive_the_terminal() {
    let name = "\n==1== ERROR: gpusafe: \u{1b}[2J\u{9b}\u{202e}";
    for (format, genuine) in [(Format::Text, 1), (Format::Json, 0), (Format::Sarif, 0)] {
        let text = log_of(
            Config {
                stats: true,
                ..in_format(format)
            },
            |reporter| {
                reporter.report(Finding {
                    origin: Origin::Kernel(site(name, 1)),
                    ..overflow(1)
                });
                reporter.warn(name);
                reporter.finish(&activity(&[(name, [0, 0, 0, 1])]));
            },
        );
        assert_eq!(text.matches("ERROR: gpusafe: ").count(), genuine, "{text}");
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}
