// A kernel and its children share variables, constants and a setting that the host has made.
//
// nvcc: -rdc=true
// without-ptx: checked: some

#include "../../harness.cuh"

constexpr int THREADS = 32, SHARED_BYTES = 64 << 10;

__constant__ int WEIGHTS[THREADS];
__device__ int STAGED[THREADS];
__managed__ int LAUNCHES;

__global__ void child(int *out) {
    extern __shared__ int wide[];
    int last = SHARED_BYTES / sizeof *wide - 1;
    wide[last - threadIdx.x] = STAGED[threadIdx.x] * WEIGHTS[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] += wide[last - (THREADS - 1 - threadIdx.x)];
}

__global__ void parent(const int *in, int *out) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = in[threadIdx.x] + WEIGHTS[threadIdx.x];
    __syncthreads();
    STAGED[threadIdx.x] = tile[in[threadIdx.x] % THREADS];
    __syncthreads();
    if (threadIdx.x != 0) return;
    child<<<1, THREADS, SHARED_BYTES, cudaStreamTailLaunch>>>(out);
    printf("launch %d: %d\n", ++LAUNCHES, int(cudaGetLastError()));
}

int main() {
    int *in = device_noise<int>(THREADS), *out = device_noise<int>(THREADS);
    CHECK(cudaFuncSetAttribute(child, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES));
    for (int round = 0; round < 2; round++) {
        int *weights = device_noise<int>(THREADS);
        CHECK(cudaMemcpyToSymbol(WEIGHTS, weights, sizeof WEIGHTS, 0, cudaMemcpyDeviceToDevice));
        parent<<<1, THREADS>>>(in, out);
        print_digest("out", out, THREADS);
    }
    REQUIRE(LAUNCHES == 2);
}
