// A kernel loads a pointer just after a free, while an earlier kernel of another stream still runs.
//
// args: fixed
// never: WARNING
//
// case: dangling
// says: an access was let through
//
// case: both-load
// args: loads fixed
// says: memory that was just freed, or is allocated later, may use it unseen
//
// case: blocking
// flags: --blocking-launches
// finding: use-after-free write of 1 byte
// at: bug
// never: WARNING

#include "../bugs/tags/tagged.cuh"

__global__ void remember(char **slot, char *buffer) { *slot = buffer; }

__global__ void set_first(char **slot) {
    **slot = 1; // <- bug
}

__global__ void set_first_late(char **slot, int milliseconds) {
    for (int i = 0; i < milliseconds; i++) __nanosleep(1'000'000);
    **slot = 1;
}

void run(bool bug) {
    const bool both_load = strcmp(first_argument, "loads") == 0;
    char *fresh = device_array<char>(1), **slot = device_copy(&fresh, 1);
    cudaStream_t side;
    CHECK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    // Loading a kernel would wait for the GPU.
    remember<<<1, 1>>>(slot, fresh);
    set_first<<<1, 1>>>(slot);
    set_first_late<<<1, 1>>>(slot, 0);
    char *stale = busy_buffer(3'000'000);
    remember<<<1, 1>>>(slot, bug ? stale : fresh);
    if (both_load) set_first_late<<<1, 1, 0, side>>>(slot, 1000);
    else hold_up<<<1, 1, 0, side>>>(1000);
    CHECK(cudaFreeAsync(stale, 0));
    set_first<<<1, 1>>>(slot);
}
