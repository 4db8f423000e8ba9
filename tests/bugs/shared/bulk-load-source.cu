// A bulk copy fetches a whole tile from a buffer that ends with a partial one.
//
// finding: out-of-bounds read of 256 bytes in global memory
// at: bug
// says: 400-byte allocation

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void load_last_tile(int4 *values) {
    __shared__ int4 tile[16];
    bulk_load(tile, values + 16, sizeof tile); // <- bug
    values[0] = tile[0];
}

void run(bool bug) { load_last_tile<<<1, 1>>>(device_array<int4>(bug ? 25 : 32)); }
