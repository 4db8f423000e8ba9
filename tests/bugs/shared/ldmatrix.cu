// The last row that `ldmatrix` is given lies past the tile.
//
// finding: out-of-bounds read of 16 bytes in shared memory
// at: bug
// says: 0 bytes after

#include "../../hopper.cuh"
#include "../bug.cuh"

__global__ void load_fragment(unsigned *out, int first_row) {
    __shared__ int4 rows[32];
    rows[threadIdx.x] = make_int4(threadIdx.x, 0, 0, 0);
    __syncthreads();
    out[threadIdx.x] = load_matrix(rows + first_row + threadIdx.x % 8); // <- bug
}

void run(bool bug) { load_fragment<<<1, 32>>>(device_array<unsigned>(32), bug ? 25 : 24); }
