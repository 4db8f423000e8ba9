// A pointer to a returned `alloca` is used by a later call, whose own larger one covers it untouched.
//
// finding: use-after-return write of 4 bytes in local memory
// at: bug
// without-ptx: finding: out-of-bounds write of 4 bytes in local memory
// without-ptx: says: below the stack pointer

#include <alloca.h>

#include "../bug.cuh"

__device__ __noinline__ void open_scratch(int *volatile *kept, int *lasting, int count) {
    int *spare = (int *)alloca(16 * count * sizeof(int));
    int *scratch = (int *)alloca(count * sizeof(int));
    kept[1] = spare;
    kept[0] = lasting ? lasting : scratch;
}

__device__ __noinline__ void use_scratch(int *volatile *kept, int count) {
    kept[1] = (int *)alloca(32 * count * sizeof(int));
    *kept[0] = 1; // <- bug
}

__global__ void work(int **kept, int *lasting, int count) {
    open_scratch(kept, lasting, count);
    use_scratch(kept, count);
}

void run(bool bug) {
    work<<<1, 1>>>(device_array<int *>(2), bug ? nullptr : device_array<int>(4), 4);
}
