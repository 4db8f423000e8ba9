// A kernel launches a child with more threads than the buffer has elements.
//
// nvcc: -rdc=true
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: child(int*)
// says: 0 bytes after a 160-byte allocation
// without-ptx: finding: canary-overwritten
// without-ptx: checked: some

#include "../bug.cuh"

__global__ void child(int *out) {
    out[threadIdx.x] = 1; // <- bug
}

__global__ void parent(int *out, int threads) { child<<<1, threads>>>(out); }

void run(bool bug) { parent<<<1, 1>>>(device_array<int>(40), bug ? 41 : 40); }
