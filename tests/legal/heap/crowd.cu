// 100,000 threads allocate at once, and other threads of a later kernel check and free the objects.

#include "../../harness.cuh"

constexpr int THREADS = 100'000;

__device__ int length_of(int owner) { return 1 + owner * 7 % (owner % 500 ? 40 : 3000); }

__global__ void make(int **lists) {
    int owner = thread_index(), length = length_of(owner);
    int *list = lists[owner] = new int[length];
    for (int i = 0; list && i < length; i++) list[i] = owner + i;
}

__global__ void check_and_free(int **lists, int *intact) {
    int owner = THREADS - 1 - thread_index(), length = length_of(owner), *list = lists[owner];
    bool good = list && uintptr_t(list) % 16 == 0;
    for (int i = 0; good && i < length; i++) good = list[i] == owner + i;
    atomicAdd(intact, good);
    delete[] list;
}

int main() {
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 64 << 20));
    int **lists = device_array<int *>(THREADS), *intact = device_array<int>(1);
    // Together the rounds take more than the heap has.
    for (int round = 1; round <= 8; round++) {
        make<<<THREADS / 250, 250>>>(lists);
        check_and_free<<<THREADS / 250, 250>>>(lists, intact);
        REQUIRE(read_back(intact) == round * THREADS);
    }
}
