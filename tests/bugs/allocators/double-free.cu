// A buffer is given back twice.
//
// nvcc: -g
// each: async pinned managed
// finding: double-free
// at: bug
// checked: any

#include "../allocators.cuh"

void run(bool bug) {
    const Allocator &allocator = chosen(ALLOCATORS);
    char *buffer = allocator.make(1000);
    if (bug) CHECK(allocator.release(buffer));
    CHECK(allocator.release(buffer)); // <- bug
}
