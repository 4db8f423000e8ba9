// A heap object is written after 1,000 more of its size were made, and are still live.
//
// finding: use-after-free write of 4 bytes in heap memory
// at: bug

#include "../bug.cuh"

__global__ void make_and_free(int **slots) { free(slots[1000] = (int *)malloc(48)); }

__global__ void make_more(int **slots) { slots[threadIdx.x] = (int *)malloc(48); }

__global__ void touch(int **slots, int slot) {
    *slots[slot] = 1; // <- bug
}

void run(bool bug) {
    int **slots = device_array<int *>(1001);
    make_and_free<<<1, 1>>>(slots);
    make_more<<<1, 1000>>>(slots);
    touch<<<1, 1>>>(slots, bug ? 1000 : 999);
}
