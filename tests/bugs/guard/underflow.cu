// A store lands in the page before a buffer.
//
// finding: out-of-bounds write of 8 bytes in global memory
// at: bug
//
// case: guard
// flags: --mode guard
// finding: out-of-bounds write
// says: before a 4096-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void write_header(long *payload) {
    payload[-1] = 4088; // <- bug
}

void run(bool bug) { write_header<<<1, 1>>>(device_array<long>(512) + (bug ? 0 : 1)); }
