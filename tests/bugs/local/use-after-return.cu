// A function returns a pointer to its own array, and the caller reads it at once.
//
// finding: use-after-return read of 4 bytes in local memory
// at: bug
// without-ptx: missed: the compiler has made the function's frame a part of the kernel's
//
// case: debug
// nvcc: -G
// finding: use-after-return read of 4 bytes in local memory
// at: bug
//
// case: linked
// nvcc: -rdc=true
// finding: use-after-return read of 4 bytes in local memory
// at: bug
// without-ptx: finding: out-of-bounds read of 4 bytes in local memory
// without-ptx: says: below the stack pointer

#include "../bug.cuh"

__device__ __noinline__ int *make_list(int *storage) {
    int own[4];
    int *list = storage ? storage : own;
    for (int i = 0; i < 4; i++) list[i] = i;
    return list;
}

__global__ void read_list(int *out, bool bug) {
    int storage[4];
    int *list = make_list(bug ? nullptr : storage);
    *out = list[2]; // <- bug
}

void run(bool bug) { read_list<<<1, 1>>>(device_array<int>(1), bug); }
