// Graphs that allocate, copy and fork, captured before their kernels have ever been loaded.

#include "../../harness.cuh"

__global__ void spread(int *scratch, const int *in) { scratch[threadIdx.x] = in[threadIdx.x % 10]; }

__global__ void collect(int *const *out, const int *scratch) {
    atomicAdd(*out, scratch[threadIdx.x]);
}

int main() {
    int *in = device_noise<int>(10), *sum = device_array<int>(1), **out = device_copy(&sum, 1);
    cudaStream_t side = new_stream();
    cudaEvent_t event;
    CHECK(cudaEventCreate(&event));
    cudaGraphExec_t step = instantiate(capture([&](cudaStream_t stream) {
        for (int count : {100, 300, 77}) {
            int *scratch;
            CHECK(cudaMallocAsync(&scratch, count * sizeof(int), stream));
            spread<<<1, count, 0, stream>>>(scratch, in);
            CHECK(cudaEventRecord(event, stream));
            CHECK(cudaStreamWaitEvent(side, event));
            CHECK(cudaMemcpyAsync(scratch, scratch + count - 1, 4, cudaMemcpyDefault, side));
            collect<<<1, count, 0, side>>>(out, scratch);
            CHECK(cudaEventRecord(event, side));
            CHECK(cudaStreamWaitEvent(stream, event));
            CHECK(cudaFreeAsync(scratch, stream));
        }
        CHECK(cudaStreamDestroy(side));
    }));
    for (int round = 0; round < 3; round++) replay(step);
    printf("%d\n", read_back(sum));

    // An allocation that outlives its graph's launch is live again after each.
    int *result;
    cudaGraphExec_t produce = instantiate(capture([&](cudaStream_t stream) {
        CHECK(cudaMallocAsync(&result, 50 * sizeof(int), stream));
        spread<<<1, 50, 0, stream>>>(result, in);
    }));
    for (int round = 0; round < 3; round++) {
        CHECK(cudaGraphLaunch(produce, 0));
        collect<<<1, 50>>>(out, result);
        print_digest("result", result, 50);
        CHECK(cudaFreeAsync(result, 0));
    }
    printf("%d\n", read_back(sum));
}
