// A pointer into the middle of a pooled buffer runs past its end, into the redzone.
//
// each: passed loaded
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 1024-byte allocation
// without-ptx loaded: missed: the header lets other pointers use the bytes behind an object
//
// case: strict
// args: far
// flags: --provenance strict
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 512 bytes after a 1024-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__device__ __forceinline__ void set(int *view, int index) {
    view[index] = 1; // <- bug
}

__global__ void passed(int *view, const int *index) { set(view, *index); }

__global__ void loaded(int *const *slot, const int *index) { set(*slot, *index); }

void run(bool bug) {
    int *pool = device_array<int>(1 << 16), *view = pool + 56;
    gpusafe_register(pool, 1024);
    gpusafe_register(pool + 384, 1024);
    int index = !bug ? -56 : strcmp(first_argument, "far") == 0 ? 328 : 200;
    if (strcmp(first_argument, "loaded") == 0) loaded<<<1, 1>>>(device_copy(&view, 1), device_copy(&index, 1));
    else passed<<<1, 1>>>(view, device_copy(&index, 1));
}
