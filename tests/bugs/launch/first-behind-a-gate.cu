// A kernel has its first launch while another waits for the host, when no code can be loaded.
//
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 400-byte allocation

#include "../../gate.cuh"
#include "../bug.cuh"

__global__ void clear(int *values) {
    values[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    int *values = device_array<int>(100);
    volatile Signal *signal = new_signal();
    hold<<<1, 1>>>(signal);
    clear<<<1, 100 + bug>>>(values);
    open_gate(signal);
}
