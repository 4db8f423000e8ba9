// The last thread stores past the end, in a program that uses the shared CUDA runtime.
//
// nvcc: -cudart shared
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug
//
// case: per-thread-stream
// nvcc: --default-stream per-thread
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug
//
// case: older-ptx
// nvcc: -arch=compute_80
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug
//
// case: lz4
// nvcc: --compress-mode=speed
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void set_ones(double *out) {
    out[thread_index()] = 1; // <- bug
}

void run(bool bug) { set_ones<<<3, 33>>>(device_array<double>(bug ? 98 : 99)); }
