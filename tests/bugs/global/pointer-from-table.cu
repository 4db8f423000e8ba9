// One row in a table of row pointers is shorter than the others.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 0 bytes after a 124-byte allocation
// says: thread (31,0,0) of block (1,0,0)

#include "../bug.cuh"

__global__ void fill_rows(int **rows) {
    int *row = rows[blockIdx.x];
    row[threadIdx.x] = 1; // <- bug
}

void run(bool bug) {
    int *rows[] = {device_array<int>(32), device_array<int>(bug ? 31 : 32), device_array<int>(32)};
    fill_rows<<<3, 32>>>(device_copy(rows, 3));
}
