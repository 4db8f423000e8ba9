//! What policy files mean, and what is said about bad ones.

use super::*;

const SAMPLE: &str = r#"# Salle des machines, première baie
admin_group = 900

[default]
default_mode = "guard"
memory_quota = "8 GiB"

[group.20]
memory_quota = "1.5GB"

[group.10]
memory_quota = "2G"
minimum_mode = "Full"
attach = false

[user.7]
attach = true
memory_quota = "unlimited"
allocation_quota = 1_000
"#;

fn parse(text: &str) -> Result<Policy> {
    file::parse("policy.toml", text)
}

fn peer(uid: u32, groups: &[u32]) -> Peer {
    Peer {
        pid: 1,
        uid,
        gid: uid,
        groups: groups.to_vec(),
        pidfd: None,
    }
}

#[test]
fn each_setting_comes_from_the_user_then_the_first_group_then_the_default() {
    let policy = parse(SAMPLE).unwrap();
    let grant = |uid, groups: &[u32]| {
        let grant = policy.grant(&peer(uid, groups));
        (grant.attach, grant.default_mode, grant.quota.bytes)
    };
    assert_eq!(grant(5, &[]), (true, Mode::Guard, 8 << 30));
    assert_eq!(grant(10, &[]), (false, Mode::Full, 2 << 30));
    assert_eq!(grant(5, &[10, 20]), (false, Mode::Full, 1_500_000_000));
    assert_eq!(grant(7, &[10]), (true, Mode::Full, u64::MAX));
    assert!(policy.is_admin(&peer(5, &[900])) && policy.is_admin(&peer(0, &[])));
    assert!(!policy.is_admin(&peer(5, &[10])));
}

#[test]
fn files_are_read_however_they_were_saved() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let latin1 = SAMPLE.chars().map(|it| u8::try_from(it).unwrap());
    let marked = format!("\u{feff}{SAMPLE}");
    let forms: [Vec<u8>; 5] = [
        marked.replace('\n', "\r\n").into(),
        SAMPLE.replace('\n', "\r").into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        latin1.collect(),
    ];
    let expected = parse(SAMPLE).unwrap().to_string();
    for form in forms {
        assert_eq!(
            parse(&text_file::decode(&form)).unwrap().to_string(),
            expected
        );
    }
}

#[test]
fn a_fault_names_its_line() {
    for (tail, words) in [
        ("[default]\nmemory_qouta = 1", "`memory_quota`"),
        ("[default]\nmemory_quota = \"1,5 GB\"", "a size such as"),
        ("[default]\nmemory_quota = 8 GiB", "quoted"),
        ("[default]\nallocation_quota = -1", "whole number"),
        (
            "[default]\nminimum_mode = \"fast\"",
            "\"full\" or \"guard\"",
        ),
        ("[user.1]\n[user.1]", "duplicate"),
        ("[retention]\ndays = 0", "would keep nothing"),
        ("[retention]\nsize = 512", "is the unit missing"),
        ("[retention]\nsize = '512 kB'", "less than 1 MB"),
        ("[user.1]\nmemory_quota = 40000", "is the unit missing"),
        ("[default]\nminimum_mode = “full”", "quoted"),
        ("[metrics]\nlisten = 70000", "a port"),
        ("\n[default", "unclosed"),
    ] {
        let error = parse(&format!("# first\n{tail}")).unwrap_err().to_string();
        assert!(error.starts_with("policy.toml, line 3 "), "{error}");
        assert!(error.contains(words), "{error}");
    }
    assert!(parse(&format!("a = {}", "[".repeat(100_000))).is_err());
}

#[test]
fn an_unknown_name_is_a_warning() {
    let policy = parse("[user.root]\nattach = false\n[user.no-such-user]\n").unwrap();
    assert!(!policy.grant(&peer(0, &[])).attach);
    let warning = "policy.toml, line 3 (`[user.no-such-user]`): there is no such user";
    assert!(policy.warnings()[0].starts_with(warning));
}

#[test]
fn metrics_are_off_or_on_loopback_unless_an_address_is_given() {
    let address = |text| parse(text).unwrap().metrics.map(|it| it.to_string());
    assert_eq!(address(""), None);
    assert_eq!(address("[metrics]").unwrap(), "127.0.0.1:9486");
    assert_eq!(address("metrics.listen = 80").unwrap(), "127.0.0.1:80");
    assert_eq!(address("metrics.listen = '::'").unwrap(), "[::]:9486");
}

#[test]
fn a_size_may_be_bytes_and_a_quota_may_be_nothing() {
    let policy = parse("retention.size = 1048576\ndefault.memory_quota = 0").unwrap();
    assert_eq!(policy.retention.bytes, 1 << 20);
    assert_eq!(policy.grant(&peer(5, &[])).quota.bytes, 0);
}
