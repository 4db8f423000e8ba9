// Host threads allocate, launch and free at once, and race to load the module.
//
// case: per-thread-stream
// nvcc: --default-stream per-thread
//
// case: shared-cudart
// nvcc: -cudart shared
//
// case: guard
// flags: --mode guard
// checked: none

#include <pthread.h>

#include "../../harness.cuh"

__global__ void set_last(int *buffer, int count, int value) { buffer[count - 1] = value; }

void *work(void *argument) {
    long &total = *(long *)argument;
    for (int round = 0; round < 20; round++) {
        int count = 1 + (total * 7919 + round) % (round % 4 ? 3000 : 900'000), *buffer, last;
        CHECK(cudaMalloc(&buffer, count * sizeof(int)));
        CHECK(cudaMemsetAsync(buffer, 0, count * sizeof(int)));
        set_last<<<1, 1>>>(buffer, count, count % 97);
        CHECK(cudaMemcpy(&last, buffer + count - 1, sizeof last, cudaMemcpyDeviceToHost));
        CHECK(cudaFree(buffer));
        total += last;
    }
    return nullptr;
}

int main() {
    pthread_t threads[6];
    long totals[6] = {1, 2, 3, 4, 5, 6};
    for (int i = 0; i < 6; i++) CHECK(pthread_create(&threads[i], nullptr, work, &totals[i]));
    for (int i = 0; i < 6; i++) {
        CHECK(pthread_join(threads[i], nullptr));
        printf("%ld\n", totals[i]);
    }
}
