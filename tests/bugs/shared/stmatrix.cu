// `stmatrix` is given rows with a padded stride, in a tile without the padding.
//
// finding: out-of-bounds write of 16 bytes in shared memory
// at: bug
// says: 128-byte

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void store_fragment(int *out, int stride) {
    __shared__ int4 rows[8];
    store_matrix(rows + threadIdx.x % 8 * stride, threadIdx.x); // <- bug
    __syncthreads();
    out[threadIdx.x] = rows[threadIdx.x % 8].x;
}

void run(bool bug) { store_fragment<<<1, 32>>>(device_array<int>(32), bug ? 2 : 1); }
