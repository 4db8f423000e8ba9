// A stream-ordered buffer is used 50 allocations after its free, in a loop that reuses its memory.
//
// flags: --quarantine-size 256K
// extra-seconds: 30
// each: argument loaded
// finding: use-after-free write of 1 byte
// at: bug
// says: 1000-byte allocation

#include "../allocators.cuh"

__global__ void set_first(char *buffer, char **slot) {
    *(slot ? *slot : buffer) = 1; // <- bug
}

void run(bool bug) {
    char *stale, *fresh;
    for (int i = 0; i <= 1350; i++) {
        CHECK(cudaMallocAsync(&fresh, 1000, 0));
        if (i == 1300) stale = fresh;
        if (i < 1350) CHECK(cudaFreeAsync(fresh, 0));
        if (i % 25 == 0) finish();
    }
    char *used = bug ? stale : fresh;
    set_first<<<1, 1>>>(used, strcmp(first_argument, "loaded") ? nullptr : device_copy(&used, 1));
}
