// A kernel without PTX reads just past a buffer, short of the guard page.
//
// nvcc: -gencode arch=compute_90,code=sm_90
// missed: a read leaves a canary as it was
// checked: none
//
// case: no-slack
// flags: --alignment 16
// finding: out-of-bounds read
// says: after a 1008-byte allocation
// checked: none

#include "../bug.cuh"

__global__ void last_of(int *values, int count) { *values = values[count - 1]; }

void run(bool bug) { last_of<<<1, 1>>>(device_array<int>(252), bug ? 253 : 252); }
