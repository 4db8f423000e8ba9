// A store runs off a static shared array into the dynamic one.
//
// finding: out-of-bounds write of 4 bytes in shared memory
// at: bug
// says: 32 bytes after

#include "../bug.cuh"

__global__ void stage(int *out, int slot) {
    __shared__ int header[8];
    extern __shared__ int body[];
    body[threadIdx.x] = header[threadIdx.x % 8] = 0;
    __syncthreads();
    header[slot] = 1; // <- bug
    __syncthreads();
    out[threadIdx.x] = header[threadIdx.x % 8] + body[31 - threadIdx.x];
}

void run(bool bug) { stage<<<1, 32, 128>>>(device_array<int>(32), bug ? 16 : 7); }
