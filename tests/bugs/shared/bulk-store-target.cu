// A bulk copy out of shared memory is longer than the global buffer it fills.
//
// finding: out-of-bounds write of 128 bytes in global memory
// at: bug
// says: 112-byte allocation

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void store_tile(int4 *out) {
    __shared__ int4 tile[8];
    for (int i = 0; i < 8; i++) tile[i] = make_int4(i, i, i, i);
    bulk_store(out, tile, sizeof tile); // <- bug
}

void run(bool bug) { store_tile<<<1, 1>>>(device_array<int4>(bug ? 7 : 8)); }
