// A range that the program maps piece by piece is one buffer, as it grows, shrinks and grows again.
//
// nvcc: -lcuda

#include "../../driver.cuh"

__global__ void number(int *values, size_t count) {
    for (size_t i = thread_index(); i < count; i += gridDim.x * blockDim.x) values[i] = i ^ count;
}

__global__ void last_of(int *const *values, int count, int *out) { *out = (*values)[count - 1]; }

int main() {
    char *range = reserve_granules(4);
    int *values = (int *)range, **slot = device_copy(&values, 1), *last = device_array<int>(1);
    int mapped = 0;
    for (int wanted : {1, 3, 2, 4, 0, 2}) {
        for (; mapped < wanted; mapped++) map_granule(range + mapped * GRANULE);
        for (; mapped > wanted; mapped--) unmap_granule(range + (mapped - 1) * GRANULE);
        if (int count = mapped * GRANULE / sizeof(int)) {
            number<<<64, 256>>>(values, count);
            last_of<<<1, 1>>>(slot, count, last);
            printf("%d\n", read_back(last));
            print_digest("range", values, count);
        }
    }
    // With a hole in the range, its start still leads to what lies beyond.
    map_granule(range + 3 * GRANULE);
    number<<<1, 32>>>((int *)(range + 4 * GRANULE) - 32, 32);
    last_of<<<1, 1>>>(slot, 4 * GRANULE / sizeof(int), last);
    printf("%d\n", read_back(last));
    for (int granule : {0, 1, 3}) unmap_granule(range + granule * GRANULE);
    CHECK(cuMemAddressFree((CUdeviceptr)range, 4 * GRANULE));
}
