//! The syntax of `GPUSAFE_OPTIONS`: `key=value` pairs between colons, with quotes as in a shell.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use gpusafe_report::{Keyword, nearest};

use crate::{Error, OPTIONS_VARIABLE, Options, Shape, Spec, Switch, TABLE};

/// What users put between options by mistake, in place of a colon.
const WRONG_SEPARATORS: [u8; 4] = *b" \t,;";

/// Options as the user gave them, in order, but with absolute paths.
#[derive(Clone, Debug, Default)]
pub struct Settings(Vec<(&'static Spec, OsString)>);

impl Settings {
    /// Those of the environment. A mode that `switch` names wins over one among the options.
    pub fn from_env(switch: Switch) -> Result<Self, Error> {
        let mut settings = Self::parse(&env::var_os(OPTIONS_VARIABLE).unwrap_or_default())?;
        if let (Switch::On(Some(mode)), Some(spec)) = (switch, Spec::named("mode")) {
            settings.push(spec, mode.word().as_ref());
        }
        Ok(settings)
    }

    /// Those in `text`.
    pub fn parse(text: &OsStr) -> Result<Self, Error> {
        let mut settings = Self::default();
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let malformed = |advice| Error::Syntax {
                near: String::from_utf8_lossy(rest).into_owned(),
                advice,
            };
            let end = rest.iter().position(|byte| b"=:\n".contains(byte));
            let (key, tail) = rest.split_at(end.unwrap_or(rest.len()));
            let key = String::from_utf8_lossy(key.trim_ascii());
            let (value, tail) = match tail {
                [b'=', tail @ ..] => {
                    let (value, tail) = take_value(tail).map_err(malformed)?;
                    (Some(value), tail)
                }
                _ => (None, tail),
            };
            match (&*key, value) {
                ("", None) => {}
                (key, _) if runs_on(key) => {
                    return Err(malformed(
                        "put `=` before a value, and a colon between options",
                    ));
                }
                (key, Some(value)) => settings.push(find(key)?, &value),
                (key, None) => match find(key)? {
                    spec @ Spec {
                        shape: Shape::Switch(_),
                        ..
                    } => settings.push(spec, "1".as_ref()),
                    _ => return Err(malformed("this option needs `=` and a value")),
                },
            }
            rest = tail.get(1..).unwrap_or_default();
        }
        Ok(settings)
    }

    /// Adds a setting after the others.
    pub fn push(&mut self, spec: &'static Spec, value: &OsStr) {
        let value = match spec.shape {
            Shape::Path(_) => absolute(value, |folder| folder),
            Shape::Template(_) => absolute(value, |folder| {
                let parts: Vec<_> = folder
                    .as_os_str()
                    .as_bytes()
                    .split(|b| *b == b'%')
                    .collect();
                OsString::from_vec(parts.join(&b"%%"[..])).into()
            }),
            Shape::Switch(_) | Shape::Text(_) => value.to_owned(),
        };
        self.0.push((spec, value));
    }

    /// Whether any setting is of the option `name`.
    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(spec, _)| spec.name == name)
    }

    /// Drops every setting of `spec`.
    pub fn remove(&mut self, spec: &Spec) {
        self.0.retain(|(held, _)| held.name != spec.name);
    }

    /// The defaults, with each setting applied in turn.
    pub fn options(&self) -> Result<Options, Error> {
        let mut options = Options::default();
        for (spec, value) in &self.0 {
            spec.apply(&mut options, value)
                .map_err(|expected| Error::Value {
                    name: spec.name,
                    value: value.to_string_lossy().into_owned(),
                    expected,
                })?;
        }
        Ok(options)
    }

    /// The text that [`Settings::parse`] reads as these settings.
    pub fn encode(&self) -> OsString {
        let encode = |(spec, value): &(&Spec, OsString)| {
            let parts: Vec<_> = value.as_bytes().split(|byte| *byte == b'\'').collect();
            [
                spec.name.as_bytes(),
                b"='",
                &parts.join(&br#"'"'"'"#[..]),
                b"'",
            ]
            .concat()
        };
        OsString::from_vec(self.0.iter().map(encode).collect::<Vec<_>>().join(&b':'))
    }
}

fn find(key: &str) -> Result<&'static Spec, Error> {
    Spec::named(key).ok_or_else(|| Error::Unknown {
        name: key.to_owned(),
        nearest: nearest(key, TABLE.iter().map(|spec| spec.name))
            .unwrap_or_default()
            .replace('-', "_"),
    })
}

/// `path` as seen from the current folder, which `quote` may rewrite.
fn absolute(path: &OsStr, quote: impl Fn(PathBuf) -> PathBuf) -> OsString {
    // No shell expands the `~` in `--log-file=~/log` or inside a quoted variable.
    let (base, rest) = match Path::new(path).strip_prefix("~") {
        Ok(rest) => (env::home_dir(), rest),
        Err(_) => (env::current_dir().ok(), Path::new(path)),
    };
    match base {
        Some(base) if !path.is_empty() => quote(base).join(rest).into(),
        _ => path.to_owned(),
    }
}

/// The value at the start of `text`, and the rest from its separator on.
fn take_value(text: &[u8]) -> Result<(OsString, &[u8]), &'static str> {
    let blanks = text.iter().take_while(|byte| b" \t".contains(byte)).count();
    let (mut value, mut rest) = (Vec::new(), &text[blanks..]);
    while let [quote @ (b'"' | b'\''), tail @ ..] = rest {
        let end = tail.iter().position(|byte| byte == quote);
        let end = end.ok_or("a quote is not closed")?;
        value.extend(&tail[..end]);
        rest = &tail[end + 1..];
    }
    let end = rest.iter().position(|byte| b":\n".contains(byte));
    let (bare, rest) = rest.split_at(end.unwrap_or(rest.len()));
    let bare = bare.trim_ascii_end();
    if holds_setting(bare) {
        return Err("put a colon between options");
    }
    if matches!(rest, [b':', b':', ..]) && !starts_setting(&rest[2..]) {
        return Err("put quotes around a value that holds a colon");
    }
    value.extend(bare);
    Ok((OsString::from_vec(value), rest))
}

/// Whether `text` is empty or starts with a known key.
fn starts_setting(text: &[u8]) -> bool {
    let key = text.split(|byte| b"=:\n".contains(byte)).next();
    let key = String::from_utf8_lossy(key.unwrap_or_default().trim_ascii());
    key.is_empty() || Spec::named(&key).is_some()
}

/// Whether `key` is a known one that goes on after a blank, comma or semicolon.
fn runs_on(key: &str) -> bool {
    key.split_once(WRONG_SEPARATORS.map(char::from))
        .is_some_and(|(first, _)| Spec::named(first).is_some())
}

/// Whether a further `key=` follows a blank, comma or semicolon in `value`.
fn holds_setting(value: &[u8]) -> bool {
    let mut words = value.split(|byte| WRONG_SEPARATORS.contains(byte)).skip(1);
    words.any(|word| word.contains(&b'=') && starts_setting(word))
}
