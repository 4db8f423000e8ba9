// An `int` is loaded from an odd place in a packet.
//
// finding: misaligned-access read of 4 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void parse(const char *packet, int offset, int *out) {
    *out = *(const int *)(packet + offset); // <- bug
}

void run(bool bug) { parse<<<1, 1>>>(device_array<char>(64), bug ? 6 : 8, device_array<int>(1)); }
