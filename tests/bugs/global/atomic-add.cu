// A histogram has no bin for its largest value.
//
// finding: out-of-bounds atomic
// at: bug
// says: 0 bytes after a 40-byte allocation

#include "../bug.cuh"

__global__ void histogram(const int *values, int *bins) {
    int bin = values[threadIdx.x] / 10;
    atomicAdd(&bins[bin], 1); // <- bug
}

void run(bool bug) {
    int values[] = {0, 42, 99, 100};
    histogram<<<1, 4>>>(device_copy(values, 4), device_array<int>(bug ? 10 : 11));
}
