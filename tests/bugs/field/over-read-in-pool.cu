// A tile loop reads some KB past a buffer that a memory pool carved from a larger block.
//
// finding: out-of-bounds read of 4 bytes
// at: bug
// says: after a 20480-byte allocation

#include "../bug.cuh"

constexpr int TILE = 2048;

__global__ void sum_tiles(const float *in, int tiles, float *out) {
    float sum = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < tiles * TILE; i += blockDim.x) {
        sum += in[i]; // <- bug
    }
    atomicAdd(out, sum);
}

void run(bool bug) {
    float *in, *neighbour;
    CHECK(cudaMallocAsync(&in, (bug ? 2.5 : 3) * TILE * sizeof(float), 0));
    CHECK(cudaMallocAsync(&neighbour, 1 << 16, 0));
    sum_tiles<<<1, 256>>>(in, 3, device_array<float>(1));
}
