// A `wmma` fragment of 16 rows is stored to a matrix of 15.
//
// finding: out-of-bounds write
// at: bug
// says: 960-byte allocation

#include <mma.h>

#include "../bug.cuh"

using namespace nvcuda::wmma;

__global__ void clear_tile(float *out) {
    fragment<accumulator, 16, 16, 16, float> cells;
    fill_fragment(cells, 0);
    store_matrix_sync(out, cells, 16, mem_row_major); // <- bug
}

void run(bool bug) { clear_tile<<<1, 32>>>(device_array<float>((bug ? 15 : 16) * 16)); }
