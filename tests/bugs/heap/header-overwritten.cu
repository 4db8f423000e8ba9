// A kernel without checks writes just before a heap object, which another then frees.
//
// flags: --kernel-exclude set_prefix
// finding: corrupt-heap-header
// at: bug
// checked: some

#include "../bug.cuh"

__global__ void make(long **slot) { *slot = new long[4]; }

__global__ void set_prefix(long **slot, int place) { (*slot)[place] = 4; }

__global__ void release(long **slot) {
    delete[] *slot; // <- bug
}

void run(bool bug) {
    long **slot = device_array<long *>(1);
    make<<<1, 1>>>(slot);
    set_prefix<<<1, 1>>>(slot, bug ? -1 : 0);
    release<<<1, 1>>>(slot);
}
