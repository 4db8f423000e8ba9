// A 32-bit index jumps over any redzone, to where CUDA itself would have put the next buffer.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 2048 bytes after a 4096-byte allocation

#include "../bug.cuh"

__global__ void poke(int *buffer, int index) {
    buffer[index] = 1; // <- bug
}

void run(bool bug) {
    int *first = device_array<int>(1024);
    for (int i = 0; i < 8; i++) device_array<int>(1024);
    poke<<<1, 1>>>(first, bug ? 1536 : 512);
}
