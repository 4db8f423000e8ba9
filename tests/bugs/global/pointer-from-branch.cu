// A branch picks the smaller of two buffers, with an index that fits only the larger.
//
// finding: out-of-bounds write of 4 bytes in global memory
// at: bug
// says: 40 bytes after a 40-byte allocation

#include "../bug.cuh"

__global__ void route(int *small, int *large, const int *key) {
    int *target = *key > 0 ? large : small;
    target[20] = 1; // <- bug
}

void run(bool bug) {
    int key = !bug;
    route<<<1, 1>>>(device_array<int>(10), device_array<int>(100), device_copy(&key, 1));
}
