//! The driver versions whose ioctls gpusafe knows, and how they differ from the bindings.

use super::{
    UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS as TrackerParameters, UvmToolsEventQueueVersion_V1,
};

/// What follows the common leading fields of `UVM_TOOLS_INIT_EVENT_TRACKER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrackerAbi {
    /// The status, then the wanted event format, as in the bindings.
    StatusThenFormat,
    /// The wanted event format, then the status.
    FormatThenStatus,
    /// The status alone. The request number implies the first event format.
    StatusOnly,
}

impl TrackerAbi {
    /// Asks for the first event format, which every supported driver has.
    pub fn request_first_format(self, parameters: &mut TrackerParameters) {
        match self {
            Self::StatusThenFormat => parameters.requestedVersion = UvmToolsEventQueueVersion_V1,
            Self::FormatThenStatus => parameters.rmStatus = UvmToolsEventQueueVersion_V1,
            Self::StatusOnly => {}
        }
    }

    /// The status that the driver left in `parameters`.
    pub fn status(self, parameters: &TrackerParameters) -> u32 {
        match self {
            Self::FormatThenStatus => parameters.requestedVersion,
            Self::StatusThenFormat | Self::StatusOnly => parameters.rmStatus,
        }
    }
}

/// One release branch of the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverAbi {
    /// The first number of the version.
    pub branch: u32,
    /// The lowest second number that has this ABI.
    pub first_release: u32,
    /// The layout of the event tracker's parameters.
    pub tracker: TrackerAbi,
}

const fn branch(branch: u32, first_release: u32, tracker: TrackerAbi) -> DriverAbi {
    DriverAbi {
        branch,
        first_release,
        tracker,
    }
}

/// Every driver that gpusafe issues ioctls to.
pub const SUPPORTED_DRIVERS: &[DriverAbi] = &[
    // The 550.40.07 beta has a shorter `UVM_MAP_EXTERNAL_ALLOCATION`.
    branch(550, 54, TrackerAbi::StatusThenFormat),
    branch(555, 0, TrackerAbi::StatusThenFormat),
    branch(560, 0, TrackerAbi::FormatThenStatus),
    branch(565, 0, TrackerAbi::StatusOnly),
    branch(570, 0, TrackerAbi::StatusOnly),
    branch(575, 0, TrackerAbi::StatusOnly),
    branch(580, 0, TrackerAbi::StatusOnly),
    branch(590, 0, TrackerAbi::StatusOnly),
    branch(595, 0, TrackerAbi::StatusOnly),
];

impl DriverAbi {
    /// The entry for a version such as `580.65.06`, if it is supported.
    pub fn of(version: &str) -> Option<Self> {
        let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
        let (branch, release) = (numbers.next()??, numbers.next()??);
        SUPPORTED_DRIVERS
            .iter()
            .copied()
            .find(|abi| abi.branch == branch && release >= abi.first_release)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_versions_are_known() {
        for known in ["550.54.14", "565.77", "580.178.04", "595.45.04"] {
            assert!(DriverAbi::of(known).is_some(), "{known}");
        }
        for unknown in [
            "535.104.05",
            "550.40.07",
            "585.1",
            "600.10",
            "580",
            "",
            "a.b",
        ] {
            assert_eq!(DriverAbi::of(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn the_format_never_lands_on_the_status() {
        for abi in SUPPORTED_DRIVERS {
            let mut parameters = TrackerParameters::default();
            abi.tracker.request_first_format(&mut parameters);
            assert_eq!(abi.tracker.status(&parameters), 0, "{abi:?}");
        }
    }
}
