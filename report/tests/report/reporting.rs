//! Folding, limits, exit statuses and merging.

use serde_json::Value;

use super::*;

#[test]
fn repeats_fold_and_the_limit_holds() {
    let text = log_of(
        Config {
            print_limit: 2,
            ..Config::default()
        },
        |reporter| {
            let Verdict::Reported(id) = reporter.report(overflow(1)) else {
                panic!("not new")
            };
            let elsewhere = Finding {
                address: Some(BASE + 5000),
                ..overflow(1)
            };
            assert_eq!(reporter.report(elsewhere), Verdict::Repeated(id));
            reporter.repeat(Verdict::Reported(id), 22);
            for line in 2..5 {
                assert!(matches!(
                    reporter.report(overflow(line)),
                    Verdict::Reported(_)
                ));
            }
            assert_eq!(reporter.finish(&Activity::default()), Some(86));
            assert_eq!(reporter.finish(&Activity::default()), Some(86));
        },
    );
    assert_eq!(text.matches("ERROR").count(), 2);
    assert_eq!(text.matches("SUMMARY").count(), 1);
    assert!(
        text.contains("4 findings (23 repeats folded, 2 beyond --print-limit);"),
        "{text}"
    );
}

#[test]
fn require_checked_counts_launches_and_names_the_flag() {
    for (percent, status) in [(75.0, None), (75.1, Some(exit::UNCHECKED))] {
        let config = Config {
            require_checked: Some(percent),
            ..Config::default()
        };
        let activity = activity(&[("a", [2, 1, 0, 0]), ("b", [0, 0, 0, 2])]);
        let activity = with_operands(activity, "c", 3);
        let text = log_of(config, |reporter| {
            assert_eq!(reporter.finish(&activity), status)
        });
        assert_eq!(text.contains("code=compute_XX"), status.is_some());
    }
}

#[test]
fn a_reporter_without_its_spool_prints_its_own_summary() {
    let config = Config {
        spool: Some("/dev/null/gone".into()),
        ..Config::default()
    };
    let text = log_of(config, |reporter| {
        assert_eq!(reporter.finish(&Activity::default()), None)
    });
    assert!(text.starts_with("==PID== SUMMARY: gpusafe: 0 findings"));
}

#[test]
fn the_collector_merges_finished_and_unfinished_reporters() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    std::fs::write(&log, "an earlier run").unwrap();
    let config = Config {
        log_file: Some(log.clone()),
        ..in_format(Format::Sarif)
    };
    let collector = Collector::new(config.clone()).unwrap();
    let config = Config {
        spool: Some(collector.spool().into()),
        ..config
    };

    let mut finished = Reporter::new(config.clone()).unwrap();
    let verdict = finished.report(overflow(1));
    finished.repeat(verdict, 6);
    finished.finish(&activity(&[("a", [1, 0, 0, 0])]));
    let mut killed = Reporter::new(config).unwrap();
    killed.checkpoint(&activity(&[("a", [2, 0, 0, 0])]));
    killed.report(overflow(2));
    assert_eq!(collector.unfinished(), [std::process::id()]);
    assert_eq!(collector.finish(), Some(86));

    let document: Value = serde_json::from_slice(&std::fs::read(log).unwrap()).unwrap();
    let results = document["runs"][0]["results"].as_array().unwrap();
    let mut counts: Vec<_> = results
        .iter()
        .map(|r| r["occurrenceCount"].as_u64())
        .collect();
    counts.sort();
    assert_eq!(counts, [Some(1), Some(7)]);
    let summary = &document["runs"][0]["properties"]["summary"];
    assert_eq!([&summary["processes"], &summary["incomplete"]], [2, 1]);
    assert_eq!(summary["kernels"]["a"]["proved"], 3);
}

#[test]
fn a_leak_that_is_folded_adds_its_bytes_with_its_count() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log");
    let config = Config {
        log_file: Some(log.clone()),
        ..in_format(Format::Sarif)
    };
    let collector = Collector::new(config.clone()).unwrap();
    let spool = Some(collector.spool().into());
    let mut reporter = Reporter::new(Config { spool, ..config }).unwrap();
    for (size, count) in [(100, 1), (601, 2)] {
        reporter.report(Finding {
            size: Some(size),
            count,
            ..Finding::new(Kind::Leak, Detector::LeakCheck)
        });
    }
    reporter.finish(&Activity::default());
    collector.finish();
    let text = std::fs::read_to_string(log).unwrap();
    assert!(text.contains("leak of 701 bytes"), "{text}");
}
