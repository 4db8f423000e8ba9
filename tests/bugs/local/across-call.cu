// A callee copies too much into one of its caller's arrays.
//
// finding: out-of-bounds write of 1 byte in local memory
// at: bug
// says: 0 bytes after
// says: 16-byte
// without-ptx: missed: the arrays of one frame have no bounds of their own
//
// case: debug
// nvcc: -G
// finding: out-of-bounds write of 1 byte in local memory
// at: bug
// says: 16-byte
//
// case: linked
// nvcc: -rdc=true
// finding: out-of-bounds write of 1 byte in local memory
// at: bug
// says: 16-byte
// without-ptx: missed: the arrays of one frame have no bounds of their own

#include "../bug.cuh"

__device__ __noinline__ void copy_text(char *to, const char *from) {
    while ((*to++ = *from++)) {} // <- bug
}

__global__ void greet(const char *name, char *out) {
    char first[16], own[16], last[16];
    copy_text(first, "hello");
    copy_text(last, "!");
    copy_text(own, name);
    *out = first[*out] + own[*out] + last[*out];
}

void run(bool bug) {
    greet<<<1, 1>>>(device_copy("sixteen letters." + !bug, 17 - !bug), device_array<char>(1));
}
