// A hash that was not reduced indexes a `__device__` table.
//
// finding: out-of-bounds atomic of 4 bytes in global memory
// at: bug
// says: BUCKETS

#include "../bug.cuh"

__device__ unsigned BUCKETS[1024];

__global__ void count_key(unsigned key, unsigned mask) {
    atomicOr(&BUCKETS[key * 2654435761u & mask], 1); // <- bug
}

void run(bool bug) { count_key<<<1, 1>>>(12345, bug ? 0xffffff : 1023); }
