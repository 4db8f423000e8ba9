//! The JSON form: one versioned object a line.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::MARKER;
use crate::{Finding, Summary};

/// Raised when a field changes its meaning or goes away.
const VERSION: u32 = 1;

/// One line of JSON output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Record {
    /// A memory error.
    Finding(Box<Finding>),
    /// The end of a run.
    Summary(Summary),
    /// A problem of gpusafe's own.
    Warning {
        /// What happened.
        message: String,
    },
}

impl Record {
    /// The line, with its line feed.
    pub fn to_line(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u32,
            #[serde(flatten)]
            record: &'a Record,
        }
        line(&Versioned {
            version: VERSION,
            record: self,
        })
    }
}

/// `value` on one line that is safe to show on a terminal.
pub fn line(value: &impl Serialize) -> String {
    // Serialising fails only for maps whose keys are not strings, and there are none.
    let json = serde_json::to_string(value).unwrap_or_default();
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.replace(MARKER, r"ERROR\u003a gpusafe:").chars() {
        if crate::text::is_unprintable(c) {
            line.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            line.push(c);
        }
    }
    line + "\n"
}

/// An address as a hexadecimal string, since many JSON readers round numbers above 2^53.
#[derive(Serialize, Deserialize)]
struct Hex(#[serde(with = "hex")] u64);

pub(crate) mod hex {
    use super::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &u64, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&format_args!("{value:#x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
        let text = String::deserialize(from)?;
        u64::from_str_radix(text.trim_start_matches("0x"), 16).map_err(de::Error::custom)
    }
}

pub(crate) mod optional_hex {
    use super::{Deserialize, Deserializer, Hex, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &Option<u64>, to: S) -> Result<S::Ok, S::Error> {
        value.map(Hex).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
        Ok(Option::<Hex>::deserialize(from)?.map(|hex| hex.0))
    }
}
