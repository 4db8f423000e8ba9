// For programs that call the driver API themselves.

#pragma once

#include <cuda.h>

#include "harness.cuh"

// `ramp(int *out, int base)` stores `base + threadIdx.x` in `out[threadIdx.x]`.
constexpr char RAMP_PTX[] = R"(
.version 7.0
.target sm_70
.address_size 64
.visible .entry ramp(.param .u64 out, .param .u32 base)
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [base];
    cvta.to.global.u64 %rd1, %rd0;
    mov.u32 %r1, %tid.x;
    add.s32 %r2, %r0, %r1;
    mul.wide.u32 %rd2, %r1, 4;
    add.s64 %rd3, %rd1, %rd2;
    st.global.u32 [%rd3], %r2;
    ret;
}
)";

inline CUcontext new_context() {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuCtxCreate_v4(&context, nullptr, 0, 0));
    return context;
}

inline CUfunction load_ramp() {
    CUmodule module;
    CUfunction ramp;
    CHECK(cuModuleLoadData(&module, RAMP_PTX));
    CHECK(cuModuleGetFunction(&ramp, module, "ramp"));
    return ramp;
}

inline void launch_ramp(CUfunction ramp, unsigned threads, CUdeviceptr out, int base) {
    void *arguments[] = {&out, &base};
    CHECK(cuLaunchKernel(ramp, 1, 1, 1, threads, 1, 1, 0, nullptr, arguments, nullptr));
}

// The step of the virtual memory calls on the GPUs that the suite runs on.
constexpr size_t GRANULE = 2 << 20;

// Reserves addresses for `granules` granules, in the runtime API's context.
inline char *reserve_granules(int granules) {
    CUdeviceptr start;
    CHECK(cudaSetDevice(0));
    CHECK(cuMemAddressReserve(&start, granules * GRANULE, 0, 0, 0));
    return (char *)start;
}

// Maps fresh memory at `start`. It lives until it is unmapped.
inline void map_granule(char *start, bool exportable = false) {
    CUmemAllocationProp properties = {};
    if (exportable) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemCreate(&handle, GRANULE, &properties, 0));
    CHECK(cuMemMap((CUdeviceptr)start, GRANULE, 0, handle, 0));
    CHECK(cuMemSetAccess((CUdeviceptr)start, GRANULE, &access, 1));
    CHECK(cuMemRelease(handle));
}

inline void unmap_granule(char *start) { CHECK(cuMemUnmap((CUdeviceptr)start, GRANULE)); }
