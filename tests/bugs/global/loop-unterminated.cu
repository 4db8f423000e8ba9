// A pointer walks along a string that has no terminator.
//
// finding: out-of-bounds read of 1 byte in global memory
// at: bug
// says: 0 bytes after a 5-byte allocation

#include "../bug.cuh"

__global__ void measure(const char *text, long *length) {
    const char *end = text;
    while (*end) end++; // <- bug
    *length = end - text;
}

void run(bool bug) { measure<<<1, 1>>>(device_copy("hello", bug ? 5 : 6), device_array<long>(1)); }
