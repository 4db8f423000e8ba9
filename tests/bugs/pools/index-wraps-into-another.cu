// An offset wraps at 2 GiB and is then widened, so it leads from one array of a pool into the one below.
//
// finding: out-of-bounds write of 1 byte
// at: bug
// says: before a 2148532224-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void mark(char *rows, const long *offset) {
    rows[*offset] = 1; // <- bug
}

void run(bool bug) {
    const long size = 2049L << 20, wanted = 2048L << 20;
    char *pool;
    CHECK(cudaMalloc(&pool, 2 * size));
    gpusafe_register(pool, size - 4096);
    gpusafe_register(pool + size, size);
    long offset = bug ? int(wanted) : wanted;
    mark<<<1, 1>>>(pool + size, device_copy(&offset, 1));
}
