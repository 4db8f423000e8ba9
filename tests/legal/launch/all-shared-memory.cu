// Kernels that take all the static, and all the dynamic, shared memory that a block can have.

#include "../../harness.cuh"

__global__ void reverse_static(int *values) {
    constexpr int COUNT = 48 * 1024 / sizeof(int);
    __shared__ int staged[COUNT];
    for (int i = threadIdx.x; i < COUNT; i += blockDim.x) staged[i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < COUNT; i += blockDim.x) values[i] = staged[COUNT - 1 - i];
}

__global__ void permute_dynamic(int *values, int count) {
    extern __shared__ int block[];
    for (int i = threadIdx.x; i < count; i += blockDim.x) block[i] = values[i];
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] += block[block[i]];
}

int main() {
    int bytes;
    CHECK(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
    int count = bytes / sizeof(int), *values = device_noise<int>(count, count);
    reverse_static<<<1, 1024>>>(values);
    finish();
    permute_dynamic<<<1, 1024, bytes>>>(values, count);
    printf("before opting in: %s\n", cudaGetErrorName(cudaGetLastError()));
    CHECK(cudaFuncSetAttribute(permute_dynamic, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               bytes));
    permute_dynamic<<<1, 1024, bytes>>>(values, count);
    print_digest("values", values, count);
}
