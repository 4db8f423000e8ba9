// An index points 100 KB past a small buffer.
//
// each: async pool graph pinned registered managed
// finding: out-of-bounds read of 1 byte
// at: bug
// says: 99000 bytes after a 1000-byte allocation

#include "../allocators.cuh"

__global__ void move_to_front(char *buffer, int index) {
    *buffer = buffer[index]; // <- bug
}

void run(bool bug) { move_to_front<<<1, 1>>>(chosen(ALLOCATORS).make(1000), bug ? 100'000 : 999); }
