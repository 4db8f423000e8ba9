// A kernel without checks reads just past a buffer, short of the guard page.
//
// nvcc: -gencode arch=compute_90,code=sm_90
// flags: --machine-code off
// missed: a read leaves a canary as it was
// checked: none
//
// case: no-slack
// flags: --machine-code off --alignment 16
// finding: out-of-bounds read
// says: after a 1008-byte allocation
// checked: none
//
// case: machine-code
// finding: out-of-bounds read of 4 bytes in global memory
// says: last_of(int*, int) +0x
// says: 0 bytes after a 1008-byte allocation

#include "../bug.cuh"

__global__ void last_of(int *values, int count) { *values = values[count - 1]; }

void run(bool bug) { last_of<<<1, 1>>>(device_array<int>(252), bug ? 253 : 252); }
