// A store lands just past a buffer, where CUDA would put the next one.
//
// each: async pool limited-pool graph pinned registered managed
// finding: out-of-bounds write of 1 byte
// at: bug
// says: 0 bytes after a 512-byte allocation

#include "../allocators.cuh"

__global__ void mark_each(char *buffer) {
    buffer[threadIdx.x] = 1; // <- bug
}

void run(bool bug) {
    char *buffer = chosen(ALLOCATORS).make(512);
    chosen(ALLOCATORS).make(512);
    mark_each<<<1, bug ? 513 : 512>>>(buffer);
}
