//! Regenerates uapi's bindings from Debian's source package of NVIDIA's open kernel modules.
//!
//! Needs apt-get, tar and libclang. It needs no root and leaves the system's package lists alone.

use crate::{succeed, target_folder};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const PACKAGE: &str = "nvidia-open-gpu-kernel-modules";
const VERSION: &str = "550.163.01";
const SOURCE_LIST: &str = "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] \
        http://deb.debian.org/debian trixie contrib\n";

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
    "nv_ioctl_(card_info|register_fd|rm_api_version)_t",
    "NVOS(00|21|54)_PARAMETERS",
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

/// Rewrites `uapi/src/nvidia/generated.rs`.
pub fn run() -> Result<()> {
    let work = target_folder()?.join("nvidia-source");
    let source = fetch(&work)?;
    let includes: String = HEADERS
        .iter()
        .map(|header| format!("#include <{header}>\n"))
        .collect();
    let wrapper = work.join("wrapper.h");
    fs::write(&wrapper, includes + EXTRACTS)?;
    let folders = INCLUDE_FOLDERS.iter().map(|folder| source.join(folder));
    bindgen::builder()
        .header(wrapper.to_string_lossy())
        .clang_args(folders.map(|folder| format!("-I{}", folder.display())))
        .allowlist_item(ITEMS.join("|"))
        // Without the fallback, the ioctl numbers are dropped in silence.
        .clang_macro_fallback()
        .clang_macro_fallback_build_dir(&work)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .raw_line(format!(
            "// From {PACKAGE} {VERSION} (MIT), by `cargo xtask bindings`."
        ))
        .generate()
        .context("bindgen failed")?
        .write_to_file("uapi/src/nvidia/generated.rs")?;
    Ok(())
}

/// Downloads and unpacks the source under `work`, unless it is there already.
fn fetch(work: &Path) -> Result<PathBuf> {
    let source = work.join(VERSION);
    if source.exists() {
        return Ok(source);
    }
    let unpacking = work.join("unpacking");
    for folder in [&work.join("lists/partial"), &unpacking] {
        fs::create_dir_all(folder)?;
    }
    fs::write(work.join("sources.list"), SOURCE_LIST)?;
    let apt_get = || {
        let mut command = Command::new("apt-get");
        let work_name = work.display();
        command.current_dir(work).args([
            "-oDir::Etc::SourceParts=-".to_owned(),
            format!("-oDir::Etc::SourceList={work_name}/sources.list"),
            format!("-oDir::State::Lists={work_name}/lists"),
            format!("-oDir::Cache={work_name}"),
        ]);
        command
    };
    succeed(apt_get().arg("update"))?;
    succeed(apt_get().args(["source", "--download-only", "--tar-only", PACKAGE]))?;
    let archive = work.join(format!("{PACKAGE}_{VERSION}.orig.tar.xz"));
    ensure!(
        archive.exists(),
        "Debian no longer ships {PACKAGE} {VERSION}"
    );
    let mut tar = Command::new("tar");
    tar.current_dir(&unpacking)
        .args(["--strip-components=1", "-xf"]);
    succeed(tar.arg(archive))?;
    fs::rename(unpacking, &source)?;
    Ok(source)
}
