// A kernel walks a range of pointers, and indexes a shorter buffer by the distance from its start.
//
// finding: out-of-bounds write of 1 byte in global memory
// at: bug
// says: 0 bytes after a 63-byte allocation

#include "../bug.cuh"

__global__ void upper_case(const char *begin, const char *end, char *out) {
    for (const char *at = begin + threadIdx.x; at < end; at += blockDim.x) {
        out[at - begin] = *at & ~' '; // <- bug
    }
}

void run(bool bug) {
    char *text = device_array<char>(64);
    upper_case<<<1, 32>>>(text, text + 64, device_array<char>(bug ? 63 : 64));
}
