// A pool reuses bytes while earlier kernels are queued, its objects touch, and biased pointers lie in them.

#include "../../pools.cuh"

__global__ void fill_backwards(int *end, int count) { end[-1 - (int)threadIdx.x] = count; }

__global__ void add_one_based(int *values) { values[threadIdx.x + 1] += threadIdx.x; }

__global__ void passed(int *biased, int first) { biased[first + int(threadIdx.x)] += 3; }

__global__ void loaded(int *const *slot, int first) { (*slot)[first + int(threadIdx.x)] *= 5; }

// Each chunk is reached from the middle of the first, while that is live and after its release.
void biased(int stride) {
    int *pool = device_array<int>(4 * stride), *place = pool + 40, **slot = device_copy(&place, 1);
    for (int chunk = 0; chunk < 4; chunk++) gpusafe_register(pool + chunk * stride, 256 * sizeof(int));
    for (int from : {0, 1}) {
        for (int chunk = from; chunk < 4; chunk++) {
            passed<<<1, 256>>>(place, chunk * stride - 40);
            loaded<<<1, 256>>>(slot, chunk * stride - 40);
        }
        finish();
        if (from == 0) gpusafe_release(pool);
    }
    printf("%d\n", read_back(pool + stride));
}

// Equal chunks that touch are all reached from the very start of the first.
void chunked() {
    int *pool = device_array<int>(1024);
    for (int first = 0; first < 1024; first += 256) gpusafe_register(pool + first, 256 * sizeof(int));
    for (int first = 0; first < 1024; first += 256) passed<<<1, 256>>>(pool, first);
    printf("%d\n", read_back(pool + 900));
}

int main() {
    chunked();
    for (int stride : {256, 384, 100'000}) biased(stride);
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
