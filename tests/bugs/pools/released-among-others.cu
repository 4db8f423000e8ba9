// A kernel is launched on a released buffer that live ones touch.
//
// args: 0
// finding: use-after-free write of 4 bytes
// at: bug
//
// case: second
// args: 1
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: after a 1024-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void clear(int *values) {
    values[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    int *pool = device_array<int>(1024), *values = pool + 256 * atoi(first_argument);
    for (int i = 0; i < 4; i++) gpusafe_register(pool + 256 * i, 1024);
    if (bug) gpusafe_release(values);
    clear<<<1, 256>>>(values);
}
