// A load lands just before a buffer that follows another.
//
// each: async pool graph pinned registered managed
// finding: out-of-bounds read of 1 byte
// at: bug
// says: 1 byte before a 1000-byte allocation

#include "../allocators.cuh"

__global__ void take_previous(char *buffer, int index) {
    buffer[index] = buffer[index - 1]; // <- bug
}

void run(bool bug) {
    chosen(ALLOCATORS).make(600);
    take_previous<<<1, 1>>>(chosen(ALLOCATORS).make(1000), bug ? 0 : 1);
}
