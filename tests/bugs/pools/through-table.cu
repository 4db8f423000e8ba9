// A kernel leaves a pooled buffer whose pointer it loads from a table.
//
// each: header nvtx
// finding: out-of-bounds write of 4 bytes
// at: bug
// says: 0 bytes after a 1000000-byte allocation
// without-ptx header: missed: the header lets other pointers use the bytes behind an object

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void mark(int *const *table, int index) {
    table[blockIdx.x][index] = 1; // <- bug
}

void run(bool bug) {
    int *pool = device_array<int>(1 << 19), *table[] = {pool + 1024, pool + (1 << 18) + 1024};
    for (int *buffer : table) chosen(ANNOTATIONS).add(buffer, 1000000);
    mark<<<2, 1>>>(device_copy(table, 2), bug ? 250000 : 249999);
}
