// `__device__`, `__constant__` and `__managed__` variables, shared by the host and two kernels.

#include "../../harness.cuh"

__constant__ float COEFFICIENTS[7];
__constant__ const float *INPUT;
__device__ int PRIMES[5] = {2, 3, 5, 7, 11};
__device__ int *LAST_PRIME = &PRIMES[4];
__device__ float RESULTS[33];
__managed__ int LAUNCHES = 10;

__global__ void evaluate() {
    static int calls;
    int i = threadIdx.x;
    RESULTS[i] += COEFFICIENTS[i % 7] * INPUT[i] + PRIMES[i % 5] + LAST_PRIME[-(i % 5)];
    if (i == 0) LAUNCHES += ++calls;
}

__global__ void mirror(const float *results, float *out) {
    out[threadIdx.x] = results[threadIdx.x] - 2 * RESULTS[32 - threadIdx.x];
}

int main() {
    float coefficients[7] = {1, 2, 3, 4, 5, 6, 7}, *results, last;
    float *input = device_noise<float>(33), *out = device_array<float>(33);
    CHECK(cudaMemcpyToSymbol(COEFFICIENTS, coefficients, sizeof coefficients));
    CHECK(cudaMemcpyToSymbol(INPUT, &input, sizeof input));
    CHECK(cudaGetSymbolAddress((void **)&results, RESULTS));
    for (int round = 0; round < 3; round++) {
        evaluate<<<1, 33>>>();
        finish();
        LAUNCHES *= 2;
    }
    mirror<<<1, 33>>>(results, out);
    print_digest("out", out, 33);
    CHECK(cudaMemcpyFromSymbol(&last, RESULTS, sizeof last, 32 * sizeof last));
    size_t size;
    CHECK(cudaGetSymbolSize(&size, RESULTS));
    printf("%d %a %zu\n", LAUNCHES, last, size);
}
