// A `wmma` fragment is loaded from a shared tile with too great a leading dimension.
//
// finding: out-of-bounds read
// at: bug
// says: in shared memory
// says: 1024-byte

#include <mma.h>

#include "../bug.cuh"

using namespace nvcuda::wmma;

__global__ void copy_tile(float *out, unsigned stride) {
    __shared__ alignas(32) float tile[16 * 16];
    for (int i = threadIdx.x; i < 16 * 16; i += 32) tile[i] = i;
    __syncthreads();
    fragment<accumulator, 16, 16, 16, float> cells;
    load_matrix_sync(cells, tile, stride, mem_row_major); // <- bug
    store_matrix_sync(out, cells, 16, mem_row_major);
}

void run(bool bug) { copy_tile<<<1, 32>>>(device_array<float>(16 * 16), bug ? 24 : 16); }
