// A stream-ordered buffer is used after its bytes have gone to another, while the GPU is busy.
//
// each: argument view loaded loaded-while-busy
// finding: use-after-free write of 1 byte
// at: bug
// says: 3000000-byte allocation

#include "tagged.cuh"

template <bool LOADED> __global__ void set_first(char *buffer, char **slot) {
    *(LOADED ? *slot : buffer) = 1; // <- bug
}

__global__ void remember(char **slot, char *buffer) { *slot = buffer; }

void run(bool bug) {
    char *fresh = device_array<char>(1), **slot = device_copy(&fresh, 1);
    // Loading a kernel would wait for the GPU.
    set_first<false><<<1, 1>>>(fresh, nullptr);
    set_first<true><<<1, 1>>>(nullptr, slot);
    remember<<<1, 1>>>(slot, fresh);
    char *stale = busy_buffer(3'000'000);
    CHECK(cudaFreeAsync(stale, 0));
    fresh = nullptr;
    CHECK(cudaMallocAsync(&fresh, 3'000'000, 0));
    char *used = bug ? stale : fresh;
    if (strcmp(first_argument, "argument") == 0) set_first<false><<<1, 1>>>(used, nullptr);
    if (strcmp(first_argument, "view") == 0) set_first<false><<<1, 1>>>(used + 1'234'567, nullptr);
    if (strcmp(first_argument, "loaded") == 0) set_first<true><<<1, 1>>>(nullptr, device_copy(&used, 1));
    if (strcmp(first_argument, "loaded-while-busy") == 0) {
        remember<<<1, 1>>>(slot, used);
        set_first<true><<<1, 1>>>(nullptr, slot);
    }
}
