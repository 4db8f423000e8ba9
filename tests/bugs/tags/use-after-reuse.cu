// A stream-ordered buffer is used after its bytes have gone to another, while the GPU is busy.
//
// each: argument view loaded loaded-while-busy loaded-beside-copy
// finding: use-after-free write of 1 byte
// at: bug
// says: 3000000-byte allocation

#include <unistd.h>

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
    if (strcmp(first_argument, "loaded-beside-copy") == 0) {
        cudaStream_t side;
        CHECK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
        CHECK(cudaLaunchHostFunc(side, [](void *) { usleep(500'000); }, nullptr));
        CHECK(cudaMemsetAsync(fresh, 0, 1, side));
    }
    char *stale = busy_buffer(3'000'000);
    CHECK(cudaFreeAsync(stale, 0));
    fresh = nullptr;
    CHECK(cudaMallocAsync(&fresh, 3'000'000, 0));
    char *used = bug ? stale : fresh;
    if (strcmp(first_argument, "argument") == 0) set_first<false><<<1, 1>>>(used, nullptr);
    if (strcmp(first_argument, "view") == 0) set_first<false><<<1, 1>>>(used + 1'234'567, nullptr);
    if (strcmp(first_argument, "loaded") == 0) set_first<true><<<1, 1>>>(nullptr, device_copy(&used, 1));
    if (strncmp(first_argument, "loaded-", 7) == 0) {
        remember<<<1, 1>>>(slot, used);
        set_first<true><<<1, 1>>>(nullptr, slot);
    }
}
