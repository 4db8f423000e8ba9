// A store lands just before an array from in-kernel `new`.
//
// finding: out-of-bounds write of 4 bytes in heap memory
// at: bug
// says: 4 bytes before a 64-byte allocation

#include "../bug.cuh"

__global__ void make_list(int **out, int slot) {
    int *list = *out = new int[16];
    list[slot] = 1; // <- bug
}

void run(bool bug) { make_list<<<1, 1>>>(device_array<int *>(1), bug ? -1 : 0); }
