// A halo is read before the dynamic shared array, where a static one ends.
//
// finding: out-of-bounds read of 4 bytes in shared memory
// at: bug
// says: 4 bytes before

#include "../bug.cuh"

__global__ void smooth(float *values, int halo) {
    __shared__ float weights[32];
    extern __shared__ float line[];
    int i = threadIdx.x;
    line[i + halo] = weights[i] = values[i];
    __syncthreads();
    float left = line[i + halo - 1]; // <- bug
    values[i] = left * weights[31 - i];
}

void run(bool bug) { smooth<<<1, 32, 33 * sizeof(float)>>>(device_array<float>(32), !bug); }
