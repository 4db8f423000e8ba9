// Kernels that are compiled at load fit as many blocks as without gpusafe, whether they take many
// registers or allow themselves far more than they use.

#include "../../harness.cuh"

__constant__ int STRIDE = 3;

template <int LOADS> __device__ void gather(float *const *rows, float *out) {
    float held[LOADS], sum = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) held[i] = rows[i][threadIdx.x + i * STRIDE];
#pragma unroll
    for (int i = 0; i < LOADS; i++) sum = sum * 0.5f + held[i];
    out[threadIdx.x] = sum;
}

template <int LOADS> __global__ void __launch_bounds__(128, 1) eager(float *const *rows, float *out) {
    gather<LOADS>(rows, out);
}

__global__ void __maxnreg__(200) generous(float *const *rows, float *out) { gather<12>(rows, out); }

int main() {
    float *row = device_noise<float>(1024), *all[96];
    for (float *&one : all) one = row;
    float **rows = device_copy(all, 96), *out = device_array<float>(128);
    for (auto kernel : {eager<32>, eager<96>, generous}) {
        int blocks, grid, threads;
        CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, 128, 0));
        CHECK(cudaOccupancyMaxPotentialBlockSize(&grid, &threads, kernel));
        printf("%d blocks, or %d of %d threads\n", blocks, grid, threads);
        kernel<<<1, 128>>>(rows, out);
        print_digest("out", out, 128);
    }
}
