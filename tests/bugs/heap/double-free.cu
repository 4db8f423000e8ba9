// Two kernels free the same heap object.
//
// each: 0 1000
// finding: double-free
// at: bug
// says: in heap memory

#include "../bug.cuh"

__global__ void make(void **slots) { slots[thread_index()] = malloc(24); }

__global__ void release(void **slot, bool forget) {
    free(*slot); // <- bug
    if (forget) *slot = nullptr;
}

void run(bool bug) {
    void **slots = device_array<void *>(1001);
    make<<<1, 1>>>(slots);
    release<<<1, 1>>>(slots, !bug);
    if (int between = atoi(first_argument)) make<<<1, between>>>(slots + 1);
    release<<<1, 1>>>(slots, !bug);
}
