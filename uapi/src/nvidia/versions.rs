//! How the ioctls of each driver version differ from the bindings.

use super::{
    UNANSWERED, UVM_MAP_EXTERNAL_ALLOCATION_PARAMS as MapParameters,
    UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS as TrackerParameters, UvmGpuMappingAttributes,
    UvmToolsEventQueueVersion_V1,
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
    /// Asks for the first event format, which every supported driver has, and makes the status
    /// [`UNANSWERED`].
    pub fn request_first_format(self, parameters: &mut TrackerParameters) {
        (parameters.rmStatus, parameters.requestedVersion) = match self {
            Self::StatusThenFormat => (UNANSWERED, UvmToolsEventQueueVersion_V1),
            Self::FormatThenStatus => (UvmToolsEventQueueVersion_V1, UNANSWERED),
            Self::StatusOnly => (UNANSWERED, 0),
        };
    }

    /// The status that the driver left in `parameters`.
    pub fn status(self, parameters: &TrackerParameters) -> u32 {
        match self {
            Self::FormatThenStatus => parameters.requestedVersion,
            Self::StatusThenFormat | Self::StatusOnly => parameters.rmStatus,
        }
    }
}

/// `UVM_MAP_EXTERNAL_ALLOCATION` with room for 32 GPUs, where the bindings have 256.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ShortMapParameters {
    base: u64,
    length: u64,
    offset: u64,
    gpus: [UvmGpuMappingAttributes; 32],
    gpu_count: u64,
    control_fd: i32,
    client: u32,
    memory: u32,
    pub(super) status: u32,
}

impl From<&MapParameters> for ShortMapParameters {
    fn from(long: &MapParameters) -> Self {
        Self {
            base: long.base,
            length: long.length,
            offset: long.offset,
            gpus: std::array::from_fn(|gpu| long.perGpuAttributes[gpu]),
            gpu_count: long.gpuAttributesCount,
            control_fd: long.rmCtrlFd,
            client: long.hClient,
            memory: long.hMemory,
            status: long.rmStatus,
        }
    }
}

/// The layouts that differ between drivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverAbi {
    /// Whether it takes [`ShortMapParameters`].
    pub has_short_map: bool,
    /// The layout of the event tracker's parameters.
    pub tracker: TrackerAbi,
}

const fn abi(has_short_map: bool, tracker: TrackerAbi) -> DriverAbi {
    DriverAbi {
        has_short_map,
        tracker,
    }
}

/// Each holds from its version to the next. Drivers newer than gpusafe are tried with the last.
const VERSIONS: [([u32; 3], DriverAbi); 4] = [
    ([535, 0, 0], abi(true, TrackerAbi::StatusOnly)),
    ([550, 40, 53], abi(false, TrackerAbi::StatusThenFormat)),
    ([560, 0, 0], abi(false, TrackerAbi::FormatThenStatus)),
    ([565, 0, 0], abi(false, TrackerAbi::StatusOnly)),
];

impl DriverAbi {
    /// The layouts for a version such as `580.65.06`, unless it is too old or no version at all.
    pub fn of(version: &str) -> Option<Self> {
        let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
        let version = [
            numbers.next()??,
            numbers.next()??,
            numbers.next().unwrap_or(Some(0))?,
        ];
        let entry = VERSIONS.iter().rfind(|entry| entry.0 <= version)?;
        Some(entry.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_gets_the_layouts_of_the_last_change_before_it() {
        let releases: [&[&str]; 4] = [
            &["535.43.02", "545.29.06", "550.40.07"],
            &["550.40.53", "550.54.14", "550.67", "555.58.02"],
            &["560.28.03"],
            &["565.77", "580.178.04", "595.45.04", "620.06.00"],
        ];
        for (versions, (_, abi)) in releases.into_iter().zip(VERSIONS) {
            for version in versions {
                assert_eq!(DriverAbi::of(version), Some(abi), "{version}");
            }
        }
        for unknown in ["525.147.05", "530.41.03", "580", "", "a.b", "580.1.x"] {
            assert_eq!(DriverAbi::of(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn the_format_never_lands_on_the_status() {
        for (_, abi) in VERSIONS {
            let mut parameters = TrackerParameters::default();
            abi.tracker.request_first_format(&mut parameters);
            assert_eq!(abi.tracker.status(&parameters), UNANSWERED, "{abi:?}");
        }
    }
}
