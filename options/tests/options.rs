//! `GPUSAFE` and `GPUSAFE_OPTIONS` as users type them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use gpusafe_options::{Error, Mode, OnError, Options, Settings, Spec, Switch, TABLE};

fn parse(text: &str) -> Result<Options, Error> {
    Settings::parse(text.as_ref())?.options()
}

#[test]
fn the_stated_defaults_are_the_real_ones_and_all_options_are_documented() {
    let manual = include_str!("../../docs/reference/options.md");
    for spec in TABLE {
        let row = manual
            .lines()
            .find(|line| line.starts_with(&format!("| `--{}", spec.name)));
        let row = row.unwrap_or_else(|| panic!("{} is not in the manual", spec.name));
        if let Some(default) = spec.default {
            assert_eq!(
                parse(&format!("{}={default}", spec.name)),
                Ok(Options::default())
            );
            assert!(row.contains(&format!("| `{default}` |")), "{row}");
        }
    }
}

#[test]
fn spellings_blanks_and_repeats() {
    let text = ":mode=full: On_Error = Continue ::leak-check\r\nquarantine_size=2 MiB:mode=guard:";
    let expected = Options {
        mode: Mode::Guard,
        on_error: OnError::Continue,
        leak_check: true,
        quarantine_size: 2 << 20,
        ..Options::default()
    };
    assert_eq!(parse(text), Ok(expected));
}

#[test]
fn any_value_survives_encoding_and_paths_become_absolute() {
    let name = OsStr::from_bytes(b"a: 'b' \"c\"=\n\xff stats=1 ");
    let mut settings = Settings::default();
    settings.push(Spec::named("cache-dir").unwrap(), name);
    let options = Settings::parse(&settings.encode())
        .unwrap()
        .options()
        .unwrap();
    assert_eq!(
        options.cache_dir,
        Some(std::env::current_dir().unwrap().join(name))
    );
}

#[test]
fn mistakes_get_advice() {
    for (text, advice) in [
        ("leakcheck=1", "did you mean `leak_check`?"),
        ("exitcode=3", "did you mean `error_exitcode`?"),
        ("log_path=x", "did you mean `log_file`?"),
        (
            "mode=fast",
            "`fast` is not a value of mode: expected full or guard",
        ),
        ("alignment=48", "a power of two from 16 to 4096"),
        ("error_exitcode=256", "a number from 0 to 255"),
        ("require_checked=NaN", "a number from 0 to 100"),
        ("quarantine_size=99999999999G", "such as 64M"),
        ("log_file=", "expected a path"),
        ("format", "needs `=` and a value"),
        ("log_file='x", "a quote is not closed"),
        ("log_file=x stats=1", "put a colon between options"),
        ("leak_check,stats", "a colon between options"),
        ("--mode guard", "put `=` before a value"),
        ("kernel_include=cub::scan", "put quotes around"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(advice), "{text}: {error}");
    }
}

#[test]
fn kernel_patterns_see_both_spellings_and_exclusion_wins() {
    let options = parse("kernel_include='^ns::':kernel_include=Pfi$:kernel_exclude=slow").unwrap();
    let kernels = ["_ZN2ns4fastEv", "_Z5scalePfi", "_ZN2ns4slowEv", "other"];
    assert_eq!(
        kernels.map(|name| options.checks_kernel(name)),
        [true, true, false, false]
    );
}

#[test]
fn the_switch() {
    let switch = |value: &str| Switch::parse(value.as_ref());
    assert_eq!(
        [switch(""), switch("0")],
        [Ok(Switch::Off), Ok(Switch::Off)]
    );
    assert_eq!(switch("1"), Ok(Switch::On(None)));
    assert_eq!(switch("guard"), Ok(Switch::On(Some(Mode::Guard))));
    assert!(
        switch("2")
            .unwrap_err()
            .to_string()
            .contains("0, 1, full or guard")
    );
}

#[test]
fn a_redzone_is_the_greater_of_its_share_and_its_least() {
    let options = Options::default();
    assert_eq!(
        [4, 512, 1001].map(|size| options.redzone(size)),
        [256, 256, 501]
    );
}
