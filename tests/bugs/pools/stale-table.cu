// A table still holds a buffer that went back to its pool while an earlier kernel was using it.
//
// finding: use-after-free write of 4 bytes
// at: bug
// says: 400-byte allocation

#include "../../pools.cuh"
#include "../bug.cuh"

__global__ void late(int *const *slot) {
    for (int i = 0; i < 30; i++) __nanosleep(1'000'000);
    **(int *const volatile *)slot = 1;
}

__global__ void clear(int *const *slot) {
    (*slot)[threadIdx.x] = 0; // <- bug
}

void run(bool bug) {
    int *values = device_array<int>(1 << 16) + 512, **slot = device_copy(&values, 1);
    gpusafe_register(values, 400);
    clear<<<1, 100>>>(slot);
    late<<<1, 1>>>(slot);
    if (bug) gpusafe_release(values);
    clear<<<1, 100>>>(slot);
}
