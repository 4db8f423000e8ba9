// A kernel is launched on a buffer after that was given back and 50 like it were made.
//
// each: async pool graph pinned managed
// finding: use-after-free write of 1 byte
// at: bug
// says: 1000-byte allocation
//
// case: guard
// each: async
// flags: --mode guard
// finding: use-after-free
// says: 1000-byte allocation
// checked: none

#include "../allocators.cuh"

__global__ void set_first(char *buffer) {
    *buffer = 1; // <- bug
}

void run(bool bug) {
    const Allocator &allocator = chosen(ALLOCATORS);
    char *stale = allocator.make(1000), *fresh;
    CHECK(allocator.release(stale));
    for (int i = 0; i < 25; i++) {
        CHECK(allocator.release(allocator.make(1000)));
        fresh = allocator.make(1000);
    }
    set_first<<<1, 1>>>(bug ? stale : fresh);
}
