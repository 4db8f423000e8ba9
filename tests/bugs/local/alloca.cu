// A store runs off an array from `alloca`.
//
// finding: out-of-bounds write of 4 bytes in local memory
// at: bug
// says: 0 bytes after
// says: 20-byte
// without-ptx: missed: the arrays of one frame have no bounds of their own

#include <alloca.h>

#include "../bug.cuh"

__global__ void squares(int *out, int count, int last) {
    int *values = (int *)alloca(count * sizeof(int));
    for (int i = 0; i <= last; i++) {
        values[i] = i * i; // <- bug
    }
    *out = values[*out];
}

void run(bool bug) { squares<<<1, 1>>>(device_array<int>(1), 5, bug ? 5 : 4); }
