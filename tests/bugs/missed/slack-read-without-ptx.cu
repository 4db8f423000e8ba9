// A kernel without PTX reads just past a buffer, short of the guard page.
//
// nvcc: -gencode arch=compute_90,code=sm_90
// missed: a read leaves a canary as it was
// checked: none

#include "../bug.cuh"

__global__ void last_of(int *values, int count) { *values = values[count - 1]; }

void run(bool bug) { last_of<<<1, 1>>>(device_array<int>(250), bug ? 251 : 250); }
