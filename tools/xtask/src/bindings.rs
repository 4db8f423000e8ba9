//! Regenerates uapi's bindings: to NVIDIA's kernel driver, and to the shim. Needs libclang.

use std::fs;

use anyhow::{Context, Result};

use crate::debian::{NVIDIA_PACKAGE, NVIDIA_VERSION, nvidia_source};
use crate::folders::target_folder;

const INCLUDE_FOLDERS: &[&str] = &[
    "src/common/sdk/nvidia/inc",
    "src/nvidia/arch/nvalloc/unix/include",
    "kernel-open/nvidia-uvm",
    "kernel-open/common/inc",
];

const HEADERS: &[&str] = &[
    "nvos.h",
    "nv-ioctl.h",
    "nv_escape.h",
    "nv-unix-nvos-params-wrappers.h",
    "class/cl0080.h",
    "class/cl2080.h",
    "ctrl/ctrl0000/ctrl0000gpu.h",
    "ctrl/ctrl0000/ctrl0000unix.h",
    "uvm_ioctl.h",
];

/// Patterns of the items to bind. The types that they mention come along.
const ITEMS: &[&str] = &[
    "NV_IOCTL_MAGIC|NV_MAX_DEVICES|NV_RM_API_VERSION_CMD_QUERY",
    "NV_ESC_(CARD_INFO|CHECK_VERSION_STR|REGISTER_FD|RM_ALLOC|RM_CONTROL|RM_FREE)",
    "NV_ESC_RM_(UN)?MAP_MEMORY|nv_ioctl_nvos33_parameters_with_fd",
    "nv_ioctl_(card_info|register_fd|rm_api_version)_t",
    "NVOS(00|21|34|54)_PARAMETERS",
    "NV01_ROOT_CLIENT|NV01_DEVICE_0|NV20_SUBDEVICE_0|NV(00|20)80_ALLOC_PARAMETERS",
    "NV0000_CTRL_(CMD_)?(GPU_GET_UUID_INFO|OS_UNIX_IMPORT_OBJECTS_FROM_FD)(_PARAMS)?",
    "UVM_(MAP_EXTERNAL_ALLOCATION|UNMAP_EXTERNAL|PAGEABLE_MEM_ACCESS)(_PARAMS)?",
    "UVM_TOOLS_(INIT_EVENT_TRACKER|SET_NOTIFICATION_THRESHOLD)(_PARAMS)?",
    "UVM_TOOLS_EVENT_QUEUE_ENABLE_EVENTS(_PARAMS)?",
    "NV0000_CTRL_CMD_GPU_GET_UUID_INFO_FLAGS_FORMAT_BINARY",
    "STATUS_NO_MEMORY|STATUS_NOT_FOUND|EVENT_ENTRY_BYTES",
    "Uvm(EventFatalFaultInfo|ToolsEventControlData)_V1",
    "Uvm(GpuMappingType|EventType|EventFaultType|EventMemoryAccessType|ToolsEventQueueVersion)",
];

/// Numbers whose definitions would bring hundreds of unused lines along.
const EXTRACTS: &str = "
        static const NvU32 STATUS_NO_MEMORY = NV_ERR_NO_MEMORY;
        static const NvU32 STATUS_NOT_FOUND = NV_ERR_OBJECT_NOT_FOUND;
        static const NvU32 EVENT_ENTRY_BYTES = sizeof(UvmEventEntry_V1);
    ";

/// Rewrites each `generated.rs` in uapi.
pub fn run() -> Result<()> {
    let source = nvidia_source()?;
    let includes: String = HEADERS
        .iter()
        .map(|header| format!("#include <{header}>\n"))
        .collect();
    let wrapper = source.with_file_name("wrapper.h");
    fs::write(&wrapper, includes + EXTRACTS)?;
    let folders = INCLUDE_FOLDERS.iter().map(|folder| source.join(folder));
    let nvidia = bindgen::builder()
        .header(wrapper.to_string_lossy())
        .clang_args(folders.map(|folder| format!("-I{}", folder.display())))
        .allowlist_item(ITEMS.join("|"));
    let origin = format!("{NVIDIA_PACKAGE} {NVIDIA_VERSION} (MIT)");
    generate(nvidia, &origin, "nvidia")?;

    let header = "uapi/include/gpusafe.h";
    let shim = bindgen::builder().header(header);
    generate(shim.allowlist_item("GPUSAFE_.*|gpusafe_.*"), header, "shim")
}

fn generate(builder: bindgen::Builder, origin: &str, module: &str) -> Result<()> {
    builder
        // Without the fallback, the ioctl numbers are dropped in silence.
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(target_folder()?)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .raw_line(format!("// From {origin}, by `cargo xtask bindings`."))
        .generate()
        .context("bindgen failed")?
        .write_to_file(format!("uapi/src/{module}/generated.rs"))?;
    Ok(())
}
