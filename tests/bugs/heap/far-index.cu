// An index reaches far from its heap object, among many live ones of the same size.
//
// finding: out-of-bounds read of 4 bytes in heap memory
// at: bug
// says: 4032 bytes after a 64-byte allocation
// without-ptx: finding: out-of-bounds read of 4 bytes in heap memory

#include "../bug.cuh"

__global__ void make_all(int **lists) { lists[threadIdx.x] = new int[16](); }

__global__ void fetch(int **lists, int slot, int *out) {
    int *list = lists[0];
    *out = list[slot]; // <- bug
}

void run(bool bug) {
    int **lists = device_array<int *>(512);
    make_all<<<1, 512>>>(lists);
    fetch<<<1, 1>>>(lists, bug ? 1024 : 15, device_array<int>(1));
}
