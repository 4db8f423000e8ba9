// An unrolled loop that counts down goes below zero.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 4 bytes before a 400-byte allocation

#include "../bug.cuh"

__global__ void count_down(int *out, int first, int last) {
    for (int i = first; i >= last; i--) {
        out[i] = i; // <- bug
    }
}

void run(bool bug) { count_down<<<1, 1>>>(device_array<int>(100), 99, bug ? -1 : 0); }
