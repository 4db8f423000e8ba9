// Kernels have their first launch, and one that needs other checks, while earlier work waits for the
// host. CUDA has their module loaded, and so neither launch waits.
//
// each: kernel host-function
//
// case: many-threads
// args: many-threads
// says: a launch runs unchecked
// checked: some

#include <unistd.h>

#include "../../gate.cuh"

// Only the data says that the threads beyond the buffer do nothing.
__global__ void fill(int *values, const int *count) {
    if (threadIdx.x < *count) values[threadIdx.x] = 1;
}

__global__ void add(int *values, const int *index) { values[*index] += 2; }

void await_on_host(void *signal) {
    for (int milliseconds = 0; *(volatile Signal *)signal == WAIT; milliseconds++) {
        usleep(1000);
        if (milliseconds == 8000) *(Signal *)signal = GAVE_UP;
    }
}

int main(int, char **argv) {
    int one = 1, *count = device_copy(&one, 1), *values = device_array<int>(2);
    volatile Signal *signal = new_signal();
    fill<<<1, 1>>>(values, count);
    finish();
    if (strcmp(argv[1], "host-function") == 0) CHECK(cudaLaunchHostFunc(0, await_on_host, (void *)signal));
    else hold<<<1, strcmp(argv[1], "kernel") == 0 ? 1 : 64>>>(signal);
    fill<<<1, 32>>>(values, count);
    add<<<1, 1>>>(values, count);
    open_gate(signal);
    print_digest("values", values, 2);
}
