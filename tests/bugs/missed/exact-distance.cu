// A 64-bit index is just the distance to another live buffer.
//
// missed: correct programs do the same; `--provenance strict` reports it
//
// case: strict
// flags: --provenance strict
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug

#include "../bug.cuh"

__global__ void scatter(int *table, const long *index) {
    table[*index] = 1; // <- bug
}

void run(bool bug) {
    int *table = device_array<int>(100), *other = device_array<int>(1 << 20);
    long index = bug ? other - table : 99;
    scatter<<<1, 1>>>(table, device_copy(&index, 1));
}
