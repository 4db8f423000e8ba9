//! The place of a GPU on the PCI bus.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A PCI address without its function, as Xids give it: `0000:3b:00`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Pci {
    /// The domain, or segment.
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device, or slot.
    pub device: u8,
}

/// Text that is no PCI address.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a PCI address such as 0000:3b:00")]
pub struct BadPci;

impl FromStr for Pci {
    type Err = BadPci;

    /// Also takes the spellings of sysfs and nvidia-smi, which end in a function.
    fn from_str(text: &str) -> Result<Self, BadPci> {
        let parse = || {
            let (domain, rest) = text.split_once(':')?;
            let (bus, rest) = rest.split_once(':')?;
            let device = rest.split('.').next()?;
            Some(Self {
                domain: u32::from_str_radix(domain, 16).ok()?,
                bus: u8::from_str_radix(bus, 16).ok()?,
                device: u8::from_str_radix(device, 16).ok()?,
            })
        };
        parse().ok_or(BadPci)
    }
}

impl fmt::Display for Pci {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{:04x}:{:02x}:{:02x}",
            self.domain, self.bus, self.device
        )
    }
}

impl From<Pci> for String {
    fn from(pci: Pci) -> Self {
        pci.to_string()
    }
}

impl TryFrom<String> for Pci {
    type Error = BadPci;

    fn try_from(text: String) -> Result<Self, BadPci> {
        text.parse()
    }
}
