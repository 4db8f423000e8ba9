// A tensor-core product from a padded shared tile and global memory, up to their last bytes.

#include <mma.h>

#include "../../harness.cuh"

using namespace nvcuda::wmma;

constexpr int SIDE = 32, PADDED = 40;

__global__ void multiply(const half *a, const half *b, float *c) {
    // The last row needs no padding.
    __shared__ alignas(32) half staged[(SIDE - 1) * PADDED + SIDE];
    for (int i = threadIdx.x; i < SIDE * SIDE; i += blockDim.x) {
        staged[i / SIDE * PADDED + i % SIDE] = a[i];
    }
    __syncthreads();
    int warp = threadIdx.x / 32, row = warp / 2 * 16, column = warp % 2 * 16;
    fragment<matrix_a, 16, 16, 16, half, row_major> left;
    fragment<matrix_b, 16, 16, 16, half, col_major> right;
    fragment<accumulator, 16, 16, 16, float> sum;
    fill_fragment(sum, 0);
    for (int k = 0; k < SIDE; k += 16) {
        load_matrix_sync(left, staged + row * PADDED + k, PADDED);
        load_matrix_sync(right, b + column * SIDE + k, SIDE);
        mma_sync(sum, left, right, sum);
    }
    store_matrix_sync(c + row * SIDE + column, sum, SIDE, mem_row_major);
}

int main() {
    float *c = device_array<float>(SIDE * SIDE);
    multiply<<<1, 128>>>(device_noise<half>(SIDE * SIDE, 2), device_noise<half>(SIDE * SIDE, 2), c);
    print_digest("product", c, SIDE * SIDE);
}
