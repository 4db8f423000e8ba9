// Two bugs that pass through one device function are two findings.
//
// flags: --on-error continue
// finding: out-of-bounds write of 4 bytes in global memory
// finding: use-after-free write of 4 bytes

#include "../harness.cuh"

__device__ __noinline__ void put(int *values, int index) { values[index] = 1; }

__global__ void put_at(int *values, int index) { put(values, index); }

int main() {
    int *values = device_array<int>(10);
    put_at<<<1, 1>>>(values, 10);
    CHECK(cudaFree(values));
    put_at<<<1, 1>>>(values, 0);
    finish();
}
