// Captured kernels with much shared memory, a cluster and an early start, and a host function.

#include "../../harness.cuh"

constexpr int SHARED_INTS = 100 * 1024 / sizeof(int);

__global__ void __cluster_dims__(2) produce(int *values) {
    extern __shared__ int staged[];
    staged[SHARED_INTS - 1 - threadIdx.x] = values[thread_index()] + 1;
    __syncthreads();
    values[thread_index()] = staged[SHARED_INTS - 32 + threadIdx.x];
    cudaTriggerProgrammaticLaunchCompletion();
}

__global__ void consume(int *const *values, int *sum) {
    cudaGridDependencySynchronize();
    atomicAdd(sum, (*values)[threadIdx.x] * threadIdx.x);
}

int main() {
    int *values = device_noise<int>(64), **slot = device_copy(&values, 1), *sum;
    CHECK(cudaMallocHost(&sum, sizeof *sum));
    *sum = 0;
    int bytes = SHARED_INTS * sizeof(int), *total = device_array<int>(1);
    CHECK(cudaFuncSetAttribute(produce, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
    auto step = [&](cudaStream_t stream) {
        produce<<<2, 32, bytes, stream>>>(values);
        cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
        early.val.programmaticStreamSerializationAllowed = 1;
        cudaLaunchConfig_t config = {dim3(1), dim3(64), 0, stream, &early, 1};
        CHECK(cudaLaunchKernelEx(&config, consume, slot, total));
        CHECK(cudaMemcpyAsync(sum, total, sizeof *sum, cudaMemcpyDeviceToHost, stream));
        CHECK(cudaLaunchHostFunc(stream, [](void *sum) { printf("%d\n", *(int *)sum); }, sum));
    };
    cudaGraphExec_t graph = instantiate(capture(step));
    for (int round = 0; round < 2; round++) {
        replay(graph);
        CHECK(cudaFree(device_array<int>(1)));
    }
    step(new_stream());
    finish();
}
