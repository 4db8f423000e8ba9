// A traversal pops its local stack when that is empty.
//
// finding: out-of-bounds read of 4 bytes in local memory
// at: bug
// says: 4 bytes before
// without-ptx: missed: the arrays of one frame have no bounds of their own

#include "../bug.cuh"

__global__ void pop(int *out, int depth) {
    int left[16], stack[16], right[16];
    for (int i = 0; i < 16; i++) left[i] = right[i] = -(stack[i] = out[i]);
    int top = stack[depth - 1]; // <- bug
    *out = top + left[depth] + right[depth];
}

void run(bool bug) { pop<<<1, 1>>>(device_array<int>(16), bug ? 0 : 1); }
