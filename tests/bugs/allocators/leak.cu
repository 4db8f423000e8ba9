// A buffer is never given back.
//
// nvcc: -g
// each: async pinned managed
// flags: --leak-check
// sanitizer: --leak-check full
// finding: leak
// at: made
// says: 1000-byte allocation
// checked: any

#include "../allocators.cuh"

void run(bool bug) {
    char *buffer = chosen(ALLOCATORS).make(1000); // <- made
    if (!bug) CHECK(chosen(ALLOCATORS).release(buffer));
}
