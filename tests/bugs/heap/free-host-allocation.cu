// A kernel frees a buffer that came from `cudaMalloc`.
//
// finding: invalid-free
// at: bug

#include "../bug.cuh"

__global__ void dispose(void *buffer) {
    free(buffer); // <- bug
}

void run(bool bug) { dispose<<<1, 1>>>(bug ? device_array<char>(64) : nullptr); }
