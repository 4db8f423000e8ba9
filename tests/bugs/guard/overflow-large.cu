// A load lands in the page after a buffer of several large pages and a few small ones.
//
// finding: out-of-bounds read of 1 byte in global memory
// at: bug
//
// case: guard
// flags: --mode guard
// finding: out-of-bounds read
// says: after a 5255168-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void load_last(const char *buffer, size_t length, char *out) {
    *out = buffer[length - 1]; // <- bug
}

void run(bool bug) {
    size_t size = (5 << 20) + (12 << 10);
    load_last<<<1, 1>>>(device_array<char>(size), size + bug, device_array<char>(1));
}
