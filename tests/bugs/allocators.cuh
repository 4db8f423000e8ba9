// The allocators other than `cudaMalloc`, chosen by the program's first argument.

#pragma once

#include "bug.cuh"

struct Allocator {
    const char *name;
    cudaError_t (*allocate)(void **, size_t);
    cudaError_t (*release)(void *);

    char *make(size_t size) const {
        void *buffer;
        CHECK(allocate(&buffer, size));
        finish();
        return (char *)buffer;
    }
};

inline cudaError_t allocate_in_stream(void **buffer, size_t size) {
    return cudaMallocAsync(buffer, size, 0);
}

inline cudaError_t free_in_stream(void *buffer) { return cudaFreeAsync(buffer, 0); }

// gpusafe serves a pool itself, unless it has a size limit or the like.
template <size_t LIMIT> cudaError_t allocate_in_own_pool(void **buffer, size_t size) {
    static cudaMemPool_t pool = new_pool(LIMIT);
    return cudaMallocFromPoolAsync(buffer, size, pool, 0);
}

inline cudaError_t allocate_in_graph(void **buffer, size_t size) {
    auto work = [&](cudaStream_t stream) { CHECK(cudaMallocAsync(buffer, size, stream)); };
    return cudaGraphLaunch(instantiate(capture(work)), 0);
}

inline cudaError_t allocate_managed(void **buffer, size_t size) {
    return cudaMallocManaged(buffer, size);
}

// Registers the middle of a larger block, so that the host's own heap is never at risk.
inline cudaError_t register_new(void **buffer, size_t size) {
    *buffer = (char *)aligned_alloc(4096, 3 * 4096) + 4096 + 512;
    return cudaHostRegister(*buffer, size, cudaHostRegisterMapped);
}

inline const Allocator ALLOCATORS[] = {
    {"async", allocate_in_stream, free_in_stream},
    {"pool", allocate_in_own_pool<0>, free_in_stream},
    {"limited-pool", allocate_in_own_pool<1 << 30>, free_in_stream},
    {"graph", allocate_in_graph, free_in_stream},
    {"pinned", cudaMallocHost, cudaFreeHost},
    {"registered", register_new, cudaHostUnregister},
    {"managed", allocate_managed, cudaFree},
};
