// A pointer into a frame is used by a later call of the same function, whose frame is in its place.
//
// each: 1 32 256 1000
// finding: use-after-return write of 4 bytes in local memory
// at: bug
// without-ptx: missed: the compiler has made the function's frame a part of the kernel's

#include "../bug.cuh"

__device__ __noinline__ int visit(int **kept, bool keep, bool use, int pick) {
    int own[4] = {1, 2, 3, 4};
    if (keep) *kept = own;
    if (use) (*kept)[1] = 0; // <- bug
    return own[pick];
}

__global__ void visit_often(int **kept, int *out, int keep_at, int use_at) {
#pragma unroll 1
    for (int call = 0; call <= use_at; call++) {
        *out += visit(kept, call == keep_at, call == use_at, call % 4);
    }
}

void run(bool bug) {
    int calls = atoi(first_argument);
    visit_often<<<1, 1>>>(device_array<int *>(1), device_array<int>(1), bug ? 0 : calls, calls);
}
