// A kernel loads a pointer just after a free, while an earlier kernel of another stream still runs.
//
// args: fixed
// says: memory that was just freed may use it unseen
//
// case: blocking
// flags: --blocking-launches
// finding: use-after-free write of 1 byte
// at: bug
// never: unseen

#include "../bugs/tags/tagged.cuh"

__global__ void remember(char **slot, char *buffer) { *slot = buffer; }

__global__ void set_first(char **slot) {
    **slot = 1; // <- bug
}

void run(bool bug) {
    char *fresh = device_array<char>(1), **slot = device_copy(&fresh, 1);
    cudaStream_t side;
    CHECK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    // Loading a kernel would wait for the GPU.
    remember<<<1, 1>>>(slot, fresh);
    set_first<<<1, 1>>>(slot);
    char *stale = busy_buffer(3'000'000);
    remember<<<1, 1>>>(slot, bug ? stale : fresh);
    hold_up<<<1, 1, 0, side>>>(1000);
    CHECK(cudaFreeAsync(stale, 0));
    set_first<<<1, 1>>>(slot);
}
