// The two ways in which a pool tells gpusafe about its objects.

#pragma once

#include "../include/gpusafe.h"
#include "harness.cuh"

struct Annotations {
    const char *name;
    void (*add)(const void *, size_t);
    void (*release)(const void *);
};

#if __has_include(<nvtx3/nvToolsExtMem.h>)
#include <nvtx3/nvToolsExtMem.h>

inline void nvtx_add(const void *address, size_t size) {
    nvtxMemVirtualRangeDesc_t range = {size, address};
    nvtxMemRegionsRegisterBatch_t batch = {NVTX_EXT_COMPATID_MEM, sizeof batch, NVTX_MEM_TYPE_VIRTUAL_ADDRESS,
                                           NVTX_MEM_HEAP_HANDLE_PROCESS_WIDE, 1, sizeof range, &range};
    nvtxMemRegionsRegister(nullptr, &batch);
}

inline void nvtx_release(const void *address) {
    nvtxMemRegionRef_t region = {address};
    nvtxMemRegionsUnregisterBatch_t batch = {NVTX_EXT_COMPATID_MEM, sizeof batch, NVTX_MEM_REGION_REF_TYPE_POINTER,
                                             1, sizeof region, &region};
    nvtxMemRegionsUnregister(nullptr, &batch);
}
#else
inline void nvtx_add(const void *, size_t) {
    puts("needs NVTX's headers");
    exit(77);
}

inline void nvtx_release(const void *) {}
#endif

inline const Annotations ANNOTATIONS[] = {
    {"header", gpusafe_register, gpusafe_release},
    {"nvtx", nvtx_add, nvtx_release},
};
