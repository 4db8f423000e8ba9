// A store misses the mapped part of a reserved range: just past it, just before it, or far off.
//
// nvcc: -lcuda
// each: 2097152 -1 9000000
// finding: out-of-bounds write of 1 byte
// at: bug
// says: a 2097152-byte allocation

#include "../../driver.cuh"
#include "../bug.cuh"

__global__ void append(char *arena, int length) {
    arena[length] = 1; // <- bug
}

void run(bool bug) {
    char *arena = reserve_granules(8);
    map_granule(arena);
    append<<<1, 1>>>(arena, bug ? atoi(first_argument) : GRANULE - 1);
}
