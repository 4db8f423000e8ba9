// A pool has no redzones, and some of its objects touch. An index that is loaded leads into padding, or into a released buffer.
//
// args: padding
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 12 bytes after a 1000-byte allocation
//
// case: released
// args: released
// finding: use-after-free write of 4 bytes
// at: bug
// says: 1000-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void mark(int *values, const int *index) {
    values[*index] = 1; // <- bug
}

void run(bool bug) {
    int *pool = device_array<int>(1024), index = 200;
    for (int i = 0; i < 4; i++) gpusafe_register(pool + 256 * i, i < 2 ? 1000 : 1024);
    if (bug && strcmp(first_argument, "released") == 0) gpusafe_release(pool + 256);
    else if (bug) index = 253;
    mark<<<1, 1>>>(pool + 256, device_copy(&index, 1));
}
