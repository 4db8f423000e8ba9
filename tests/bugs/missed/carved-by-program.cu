// A store runs off a buffer that the program itself carved from a larger allocation.
//
// missed: the parts of one allocation have no bounds of their own

#include "../bug.cuh"

__global__ void fill_both(int *first, int count, int *second) {
    second[threadIdx.x] = 2;
    if (threadIdx.x < count) first[threadIdx.x] = 1;
}

void run(bool bug) {
    int *arena = device_array<int>(16 + 32);
    fill_both<<<1, 32>>>(arena, bug ? 17 : 16, arena + 16);
}
