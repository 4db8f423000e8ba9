// A local array is read after the block that declared it has ended.
//
// missed: block scopes leave no trace in PTX

#include "../bug.cuh"

__device__ __noinline__ int *fill(int *array) {
    for (int i = 0; i < 4; i++) array[i] = i;
    return array;
}

__global__ void outlive(int *out, bool bug) {
    int outer[4], *kept;
    {
        int inner[4];
        kept = fill(bug ? inner : outer);
    }
    *out = kept[2];
}

void run(bool bug) { outlive<<<1, 1>>>(device_array<int>(1), bug); }
