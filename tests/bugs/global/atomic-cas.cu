// A hash table's probe does not wrap around at the last slot.
//
// finding: out-of-bounds atomic
// at: bug
// says: 0 bytes after a 64-byte allocation

#include "../bug.cuh"

__global__ void insert(unsigned long long *slots, unsigned mask) {
    unsigned slot = 7;
    while (atomicCAS(&slots[slot & mask], 0, threadIdx.x + 1) != 0) slot++; // <- bug
}

void run(bool bug) { insert<<<1, 2>>>(device_array<unsigned long long>(8), bug ? ~0u : 7); }
