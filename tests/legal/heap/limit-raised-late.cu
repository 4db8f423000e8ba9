// The heap's limit is raised after another kernel of the module has run, but before any `malloc`.

#include "../../harness.cuh"

__global__ void clear(char **slot) { *slot = nullptr; }

__global__ void make_large(char **slot) { *slot = (char *)malloc(40 << 20); }

int main() {
    char **slot = device_array<char *>(1);
    clear<<<1, 1>>>(slot);
    finish();
    if (cudaDeviceSetLimit(cudaLimitMallocHeapSize, 128 << 20) != cudaSuccess) {
        skip("this driver fixes the heap's size when the module is loaded");
    }
    make_large<<<1, 1>>>(slot);
    REQUIRE(read_back(slot) != nullptr);
}
