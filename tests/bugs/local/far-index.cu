// An index that comes from data points far beyond the thread's stack.
//
// finding: out-of-bounds write of 1 byte in local memory
// at: bug
// says: 99936 bytes after

#include "../bug.cuh"

__global__ void note(const int *code, char *out) {
    char seen[64] = {};
    seen[code[0]] = 1; // <- bug
    *out = seen[code[1]];
}

void run(bool bug) {
    int code[] = {bug ? 100'000 : 63, 5};
    note<<<1, 1>>>(device_copy(code, 2), device_array<char>(1));
}
