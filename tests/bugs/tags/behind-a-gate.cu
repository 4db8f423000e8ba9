// While a kernel holds the stream for the host, a 64-bit index leaves a buffer for bytes that earlier ones had.
//
// finding: out-of-bounds write of 1 byte
// at: bug
// says: after a 3000000-byte allocation

#include "../../gate.cuh"
#include "tagged.cuh"

__global__ void mark(char *buffer, long index, const int *is_wanted) {
    if (*is_wanted) buffer[index] = 1; // <- bug
}

void run(bool bug) {
    const long size = 3'000'000;
    int one = 1, *is_wanted = device_copy(&one, 1);
    volatile Signal *signal = new_signal();
    // The first round loads the kernel.
    for (int round : {0, 1}) {
        if (round == 1) hold<<<1, 1>>>(signal);
        char *buffer = busy_buffer(size);
        mark<<<1, 1>>>(buffer, size - 1 + round * bug * 9000, is_wanted);
        CHECK(cudaFreeAsync(buffer, 0));
    }
    open_gate(signal);
}
