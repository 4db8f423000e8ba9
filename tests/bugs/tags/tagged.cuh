// Buffers that have a tag and no guard pages, since many like them came before.

#pragma once

#include "../../hold_up.cuh"
#include "../bug.cuh"

// The middle one of the last buffers of a long series. All of them stay live.
inline char *late_buffer(size_t size, int count = 600) {
    char *middle = nullptr, *buffer;
    for (int i = 0; i < count; i++) {
        CHECK(cudaMalloc(&buffer, size));
        if (i == count - 100) middle = buffer;
    }
    return middle;
}

// A buffer in the memory of many earlier ones of other sizes, whose kernels are all still queued.
inline char *busy_buffer(size_t size) {
    char *buffer;
    hold_up<<<1, 1>>>(200);
    for (int i = 400; i >= 0; i--) {
        CHECK(cudaMallocAsync(&buffer, size + i % 7 * 5000, 0));
        if (i > 0) CHECK(cudaFreeAsync(buffer, 0));
    }
    return buffer;
}
