// A pool reuses bytes while earlier kernels are queued, and its objects touch.

#include "../../pools.cuh"

__global__ void fill_backwards(int *end, int count) { end[-1 - (int)threadIdx.x] = count; }

__global__ void add_one_based(int *values) { values[threadIdx.x + 1] += threadIdx.x; }

int main() {
    int *pool = device_array<int>(1024);
    for (int count : {64, 200, 7}) {
        gpusafe_register(pool, count * sizeof(int));
        gpusafe_register(pool + count, count * sizeof(int));
        fill_backwards<<<1, count>>>(pool + count, count);
        add_one_based<<<1, count>>>(pool + count - 1);
        gpusafe_release(pool);
        gpusafe_release(pool + count);
    }
    gpusafe_forget(pool, 1024 * sizeof(int));
    add_one_based<<<1, 1000>>>(pool);
    printf("%d %d\n", read_back(pool + 3), read_back(pool + 300));
}
