// A kernel on one GPU reads buffers that another made before and after peer access was enabled.

#include "../../harness.cuh"

__global__ void add(const int *a, const int *b, int *sum) {
    sum[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}

int main() {
    int devices, reachable = 0;
    CHECK(cudaGetDeviceCount(&devices));
    if (devices > 1) CHECK(cudaDeviceCanAccessPeer(&reachable, 0, 1));
    if (!reachable) skip("needs two GPUs that are peers");

    CHECK(cudaSetDevice(1));
    int *before = device_noise<int>(100);
    CHECK(cudaSetDevice(0));
    CHECK(cudaDeviceEnablePeerAccess(1, 0));
    CHECK(cudaSetDevice(1));
    int *after = device_noise<int>(100);
    CHECK(cudaSetDevice(0));
    int *sum = device_array<int>(100);
    add<<<1, 100>>>(before, after, sum);
    CHECK(cudaMemcpyPeer(after, 1, sum, 0, 100 * sizeof(int)));
    print_digest("sum", sum, 100);
    print_digest("copy", after, 100);
}
