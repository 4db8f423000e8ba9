// A bulk copy is longer than the shared array it fills.
//
// finding: out-of-bounds write of 272 bytes in shared memory
// at: bug
// says: 256-byte
// without-ptx: finding: out-of-bounds write of 272 bytes in shared memory

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void load_tile(int4 *values, unsigned size) {
    __shared__ int4 tile[16];
    bulk_load(tile, values, size); // <- bug
    values[0] = tile[15];
}

void run(bool bug) { load_tile<<<1, 1>>>(device_array<int4>(64), bug ? 272 : 256); }
