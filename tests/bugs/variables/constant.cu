// A `__constant__` filter is read at a tap that it lacks: the next, the one before, or far off.
//
// each: 9 -1 5000
// finding: out-of-bounds read of 4 bytes in constant memory
// at: bug
// says: TAPS
// without-ptx: missed: compilers may read constants before they know that the index is valid

#include "../bug.cuh"

__constant__ float GAINS[4], TAPS[9], OFFSETS[4];

__global__ void apply(float *value, int tap) {
    float weight = TAPS[tap]; // <- bug
    *value = weight * GAINS[tap & 3] + OFFSETS[tap & 3];
}

void run(bool bug) { apply<<<1, 1>>>(device_array<float>(1), bug ? atoi(first_argument) : 8); }
