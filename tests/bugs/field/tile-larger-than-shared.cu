// Dynamic shared memory is sized for a small matrix, but the kernel fills a whole tile.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: after
// says: 900-byte

#include "../bug.cuh"

__global__ void transpose(float *matrix, int side) {
    extern __shared__ float tile[];
    int x = threadIdx.x, y = threadIdx.y;
    bool inside = x < side && y < side;
    tile[y * 16 + x] = inside ? matrix[y * side + x] : 0; // <- bug
    __syncthreads();
    if (inside) matrix[y * side + x] = tile[min(x * 16 + y, 224)];
}

void run(bool bug) {
    int side = 15, cells = bug ? side * side : 16 * 16;
    transpose<<<1, dim3(16, 16), cells * sizeof(float)>>>(device_array<float>(side * side), side);
}
