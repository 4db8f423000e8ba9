// A kernel is launched on a buffer that has just been given back.
//
// each: async pool limited-pool graph pinned managed
// finding: use-after-free write of 1 byte
// at: bug
// says: 1000-byte allocation

#include "../allocators.cuh"

__global__ void set_flag(char *buffer) {
    buffer[10] = 1; // <- bug
}

void run(bool bug) {
    const Allocator &allocator = chosen(ALLOCATORS);
    char *buffer = allocator.make(1000);
    if (bug) CHECK(allocator.release(buffer));
    set_flag<<<1, 1>>>(buffer);
    finish();
    if (!bug) CHECK(allocator.release(buffer));
}
