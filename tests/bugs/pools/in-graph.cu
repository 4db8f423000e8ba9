// A graph's kernel overruns a pooled buffer that is still live.
//
// each: argument loaded
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 400-byte allocation
// without-ptx loaded: missed: the header lets other pointers use the bytes behind an object

#include "../../pools.cuh"
#include "../bug.cuh"

template <bool LOADS> __global__ void clear(int *values, int *const *slot) {
    (LOADS ? *slot : values)[threadIdx.x] = 0; // <- bug
}

const struct {
    const char *name;
    void (*kernel)(int *, int *const *);
} WAYS[] = {{"argument", clear<false>}, {"loaded", clear<true>}};

void run(bool bug) {
    int *values = device_array<int>(1 << 16) + 512, **slot = device_copy(&values, 1);
    gpusafe_register(values, 400);
    replay(instantiate(capture([&](cudaStream_t stream) {
        chosen(WAYS).kernel<<<1, bug ? 101 : 100, 0, stream>>>(values, slot);
    })));
}
