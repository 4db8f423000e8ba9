//! The ioctls of NVIDIA's kernel driver: the resource manager (RM) and unified memory (UVM).

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod generated;
mod versions;

pub use generated::*;
pub use versions::{DriverAbi, ShortMapParameters, TrackerAbi};

use std::mem::offset_of;

/// The resource manager's device. Every CUDA program opens it well before it can fault.
pub const CONTROL_DEVICE: &str = "/dev/nvidiactl";
/// The device of unified memory. An open one stands for a GPU address space.
pub const UVM_DEVICE: &str = "/dev/nvidia-uvm";

/// No driver gives this status. It stays if a driver has its status elsewhere in the parameters.
pub const UNANSWERED: u32 = u32::MAX - 1;

/// The parameters of an ioctl.
///
/// # Safety
/// Any bytes must be a valid `Self`.
pub unsafe trait Ioctl: Copy {
    /// The name to show in errors.
    const NAME: &'static str;
    /// The request number.
    const REQUEST: u32;
    /// The field for the driver's verdict, where the call has one. Zero is success.
    fn status(&mut self) -> Option<&mut u32>;
}

/// The list of GPUs that `NV_ESC_CARD_INFO` fills in.
pub type CardList = [nv_ioctl_card_info_t; NV_MAX_DEVICES as usize];

/// RM requests encode their size as most ioctls do. UVM requests are bare numbers.
macro_rules! request {
    (rm $number:ident $parameters:ty) => {{
        const BYTES: usize = size_of::<$parameters>();
        ioctl_sys::iorw!(NV_IOCTL_MAGIC, $number, BYTES)
    }};
    (uvm $number:ident $parameters:ty) => {
        $number
    };
}

macro_rules! ioctls {
    ($($module:ident $number:ident: $parameters:ty, $bytes:literal $(, $($status:ident).+ at $at:literal)?;)*) => {$(
        const _: () = assert!(size_of::<$parameters>() == $bytes);
        $(const _: () = assert!(offset_of!($parameters, $($status).+) == $at);)?

        // SAFETY: the type is plain integers and pointers.
        unsafe impl Ioctl for $parameters {
            const NAME: &'static str = stringify!($number);
            #[allow(clippy::cast_possible_truncation, reason = "the sizes are small")]
            const REQUEST: u32 = request!($module $number $parameters);
            fn status(&mut self) -> Option<&mut u32> {
                None $(.or(Some(&mut self$(.$status)+)))?
            }
        }
    )*};
}

ioctls! {
    rm NV_ESC_CARD_INFO: CardList, 2304;
    rm NV_ESC_CHECK_VERSION_STR: nv_ioctl_rm_api_version_t, 72;
    rm NV_ESC_REGISTER_FD: nv_ioctl_register_fd_t, 4;
    rm NV_ESC_RM_ALLOC: NVOS21_PARAMETERS, 32, status at 28;
    rm NV_ESC_RM_CONTROL: NVOS54_PARAMETERS, 32, status at 28;
    rm NV_ESC_RM_FREE: NVOS00_PARAMETERS, 16, status at 12;
    rm NV_ESC_RM_MAP_MEMORY: nv_ioctl_nvos33_parameters_with_fd, 56, params.status at 40;
    rm NV_ESC_RM_UNMAP_MEMORY: NVOS34_PARAMETERS, 32, status at 24;
    uvm UVM_MAP_EXTERNAL_ALLOCATION: UVM_MAP_EXTERNAL_ALLOCATION_PARAMS, 9264, rmStatus at 9260;
    uvm UVM_MAP_EXTERNAL_ALLOCATION: ShortMapParameters, 1200, status at 1196;
    uvm UVM_UNMAP_EXTERNAL: UVM_UNMAP_EXTERNAL_PARAMS, 40, rmStatus at 32;
    uvm UVM_PAGEABLE_MEM_ACCESS: UVM_PAGEABLE_MEM_ACCESS_PARAMS, 8, rmStatus at 4;
    // Its status moves between versions: see `TrackerAbi`.
    uvm UVM_TOOLS_INIT_EVENT_TRACKER: UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS, 64;
    uvm UVM_TOOLS_SET_NOTIFICATION_THRESHOLD:
        UVM_TOOLS_SET_NOTIFICATION_THRESHOLD_PARAMS, 8, rmStatus at 4;
    uvm UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS:
        UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS_PARAMS, 16, rmStatus at 8;
}

const _: () = {
    assert!(offset_of!(UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS, rmStatus) == 48);
    assert!(offset_of!(UVM_TOOLS_INIT_EVENT_TRACKER_PARAMS, requestedVersion) == 52);
    assert!(offset_of!(UvmEventFatalFaultInfo_V1, address) == 8);
    assert!(NVOS54_PARAMETERS::REQUEST == 0xc020_462a);
};
