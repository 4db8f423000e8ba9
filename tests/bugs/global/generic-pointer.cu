// A pointer that may be to shared or to global memory overruns the global buffer.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 252-byte allocation

#include "../bug.cuh"

__global__ void stage(int *spill, int *out, bool fits) {
    __shared__ int near[64];
    int *scratch = fits ? near : spill;
    scratch[threadIdx.x] = threadIdx.x; // <- bug
    __syncthreads();
    out[threadIdx.x] = scratch[threadIdx.x / 2];
}

void run(bool bug) { stage<<<1, 64>>>(device_array<int>(63), device_array<int>(64), !bug); }
